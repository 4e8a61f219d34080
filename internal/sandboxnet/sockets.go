package sandboxnet

import (
	"errors"
	"fmt"
	"os"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/guestnet"
)

const (
	// streamsPort is arbitrary: connections to every port are redirected to it.
	streamsPort = 1
	lookupsPort = 53
	backlog     = 1024
)

// Sockets is the node's copy of a sandbox's sockets. While the gateway is down, the guest's traffic
// queues in them.
type Sockets struct {
	streams, lookups int
}

// OpenSockets listens in a slot's gateway namespace. It fails while the sockets of an earlier call
// are still open.
func OpenSockets(namespacePath string) (*Sockets, error) {
	s := &Sockets{streams: -1, lookups: -1}
	err := InNamespace(namespacePath, func() error {
		return errors.Join(s.listen(), redirectTCP(),
			// Every address is local here, so without this a ping to any host would seem to
			// succeed.
			os.WriteFile("/proc/sys/net/ipv4/icmp_echo_ignore_all", []byte("1"), 0))
	})
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("listen in a sandbox's gateway namespace: %w", err)
	}
	return s, nil
}

// Close closes the sockets.
func (s *Sockets) Close() {
	_, _ = unix.Close(s.streams), unix.Close(s.lookups)
}

func (s *Sockets) listen() (err error) {
	const flags = unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK
	if s.streams, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|flags, 0); err != nil {
		return err
	}
	if s.lookups, err = unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|flags, 0); err != nil {
		return err
	}
	return errors.Join(
		unix.SetsockoptInt(s.streams, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
		unix.SetsockoptInt(s.streams, unix.SOL_IP, unix.IP_TRANSPARENT, 1),
		unix.Bind(s.streams, &unix.SockaddrInet4{Port: streamsPort}),
		unix.Listen(s.streams, backlog),
		unix.Bind(s.lookups, &unix.SockaddrInet4{Addr: guestnet.Gateway.Addr().As4(), Port: lookupsPort}),
	)
}

// redirectTCP sends all TCP to the listener. Unlike NAT, tproxy keeps no state that a guest could
// exhaust, and preserves the destination address.
func redirectTCP() error {
	rules, err := nftables.New()
	if err != nil {
		return err
	}
	table := rules.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "coppice"})
	chain := rules.AddChain(&nftables.Chain{
		Name: "steer", Table: table, Type: nftables.ChainTypeFilter,
		Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityMangle,
	})
	rules.FlushChain(chain)
	rules.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{unix.IPPROTO_TCP}},
		&expr.Immediate{Register: 1, Data: binaryutil.BigEndian.PutUint16(streamsPort)},
		&expr.TProxy{Family: byte(nftables.TableFamilyIPv4), TableFamily: byte(nftables.TableFamilyIPv4), RegPort: 1},
	}})
	if err := rules.Flush(); err != nil {
		return fmt.Errorf("add the tproxy rule (requires the kernel module nft_tproxy): %w", err)
	}
	return nil
}
