package sandboxnet

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/guestnet"
	"github.com/coppice/coppice/internal/rpc"
)

const (
	// Probes can be lost, and a guest answers at most one per connection every half second.
	probeRounds, roundGap = 3, time.Second
	// A batch is small enough for the queues between the socket and the guest.
	probeBatch, batchGap = 64, 5 * time.Millisecond
)

// Connection is a TCP connection that a guest considers open.
type Connection struct {
	GuestPort uint16
	// Remote is an IPv4 address and port.
	Remote netip.AddrPort
}

// ResetStaleConnections makes a guest close the connections that have no peer in the gateway
// namespace. It sends each a SYN, which the guest answers with an ACK (RFC 5961, section 4). The
// host's kernel answers an unexpected ACK with a reset that the guest accepts. Live connections are
// not affected.
func ResetStaleConnections(ctx context.Context, namespacePath string, connections []Connection) error {
	var raw int
	err := InNamespace(namespacePath, func() (err error) {
		raw, err = unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_RAW)
		return err
	})
	if err != nil {
		return fmt.Errorf("open a raw socket in a sandbox's gateway namespace: %w", err)
	}
	defer unix.Close(raw)

	guest := &unix.SockaddrInet4{Addr: guestnet.Guest.Addr().As4()}
	for round := range probeRounds {
		gap := time.Duration(round) * roundGap
		for batch := range slices.Chunk(connections, probeBatch) {
			if err := rpc.Sleep(ctx, gap); err != nil {
				return err
			}
			gap = batchGap
			for _, c := range batch {
				// A full queue drops the packet, and the next round sends it again.
				_ = unix.Sendto(raw, c.syn(), 0, guest)
			}
		}
	}
	return nil
}

// syn returns an IPv4 SYN packet from the connection's remote end. The kernel fills in the length
// and checksum of the IP header.
func (c Connection) syn() []byte {
	const (
		headerSize = 20 // Of both IP and TCP, without options.
		flagSYN    = 0x02
	)
	packet := make([]byte, 2*headerSize)
	ip, tcp := packet[:headerSize], packet[headerSize:]
	ip[0], ip[8], ip[9] = 4<<4|headerSize/4, 64, unix.IPPROTO_TCP
	copy(ip[12:], c.Remote.Addr().AsSlice())
	copy(ip[16:], guestnet.Guest.Addr().AsSlice())
	binary.BigEndian.PutUint16(tcp[0:], c.Remote.Port())
	binary.BigEndian.PutUint16(tcp[2:], c.GuestPort)
	tcp[12], tcp[13] = headerSize/4<<4, flagSYN

	// TCP's checksum covers the protocol, its length, both addresses and itself.
	sum := uint32(unix.IPPROTO_TCP + headerSize)
	for word := range slices.Chunk(packet[12:], 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	binary.BigEndian.PutUint16(tcp[16:], ^uint16(sum))
	return packet
}
