package wire

import (
	"bufio"
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/types/known/durationpb"

	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
)

// version is the first byte of a handover, which carries the two sockets. A
// length-prefixed ConfigureRequest follows, and the gateway answers Quiet. After that
// the node sends only renewals of the lease.
const version = 1

// For as long as a sandbox is attached, the gateway sends one of these bytes
// whenever the other stops being true.
const (
	// Quiet says that the sandbox has no request in flight.
	Quiet byte = 1
	// Busy says that it has.
	Busy byte = 2
)

// Wire is a sandbox's traffic, as the gateway gets it.
type Wire struct {
	SandboxID string
	Rules     *gatewayv1.Rules
	// Streams accepts the guest's TCP connections, to whatever address and port.
	Streams net.Listener
	// Lookups gets its DNS queries over UDP.
	Lookups net.PacketConn

	leaseEnd time.Duration
}

// Send hands the sockets over until the uptime leaseEnd, or for zero without a limit.
func (s *Sockets) Send(conn *net.UnixConn, sandboxID string, rules *gatewayv1.Rules, leaseEnd time.Duration) error {
	if _, _, err := conn.WriteMsgUnix([]byte{version}, unix.UnixRights(s.streams, s.lookups), nil); err != nil {
		return err
	}
	about := &gatewayv1.ConfigureRequest{SandboxId: sandboxID, Rules: rules}
	if leaseEnd != 0 {
		about.LeaseEnd = durationpb.New(leaseEnd)
	}
	_, err := protodelim.MarshalTo(conn, about)
	return err
}

// Receive takes what Send hands over.
func Receive(conn *net.UnixConn) (*Wire, error) {
	first, control := make([]byte, 1), make([]byte, unix.CmsgSpace(2*4))
	_, n, _, _, err := conn.ReadMsgUnix(first, control)
	if err != nil {
		return nil, err
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(control[:n]); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	files := make([]*os.File, len(fds))
	for i, fd := range fds {
		files[i] = os.NewFile(uintptr(fd), "wire")
		defer files[i].Close()
	}
	if first[0] != version || len(files) != 2 {
		return nil, errors.New("the node did not hand over two sockets in a known version")
	}

	var about gatewayv1.ConfigureRequest
	if err := protodelim.UnmarshalFrom(bufio.NewReader(conn), &about); err != nil {
		return nil, err
	}
	w := &Wire{SandboxID: about.GetSandboxId(), Rules: about.GetRules(), leaseEnd: about.GetLeaseEnd().AsDuration()}
	if w.Streams, err = net.FileListener(files[0]); err != nil {
		return nil, err
	}
	if w.Lookups, err = net.FilePacketConn(files[1]); err != nil {
		return nil, errors.Join(err, w.Streams.Close())
	}
	return w, nil
}

// Destination is what the guest dialled, for a connection from Streams.
func Destination(conn net.Conn) (netip.AddrPort, error) {
	return netip.ParseAddrPort(conn.LocalAddr().String())
}
