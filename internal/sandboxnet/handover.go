package sandboxnet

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

// version is the first byte of a handover, and is sent together with the two sockets. A
// length-prefixed ConfigureRequest follows, and the gateway answers Idle. After that the node sends
// only lease renewals.
const version = 1

// While a sandbox is attached, the gateway sends one of these bytes whenever its state changes.
const (
	// Idle means that the sandbox has no request in flight.
	Idle byte = 1
	// Busy means that it has at least one.
	Busy byte = 2
)

// Attachment is the gateway's end of a handover: one sandbox's sockets, rules and lease.
type Attachment struct {
	SandboxID string
	Rules     *gatewayv1.Rules
	// Streams accepts the guest's TCP connections, to any address and port.
	Streams net.Listener
	// Lookups receives the guest's DNS queries over UDP.
	Lookups net.PacketConn

	leaseEnd time.Duration
}

// Send passes the sockets to the gateway. The lease ends when the host's uptime reaches leaseEnd,
// or never if that is zero.
func (s *Sockets) Send(conn *net.UnixConn, sandboxID string, rules *gatewayv1.Rules, leaseEnd time.Duration) error {
	if _, _, err := conn.WriteMsgUnix([]byte{version}, unix.UnixRights(s.streams, s.lookups), nil); err != nil {
		return err
	}
	request := &gatewayv1.ConfigureRequest{SandboxId: sandboxID, Rules: rules}
	if leaseEnd != 0 {
		request.LeaseEnd = durationpb.New(leaseEnd)
	}
	_, err := protodelim.MarshalTo(conn, request)
	return err
}

// Receive reads a handover written by Send.
func Receive(conn *net.UnixConn) (*Attachment, error) {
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

	var request gatewayv1.ConfigureRequest
	if err := protodelim.UnmarshalFrom(bufio.NewReader(conn), &request); err != nil {
		return nil, err
	}
	a := &Attachment{SandboxID: request.GetSandboxId(), Rules: request.GetRules(), leaseEnd: request.GetLeaseEnd().AsDuration()}
	if a.Streams, err = net.FileListener(files[0]); err != nil {
		return nil, err
	}
	if a.Lookups, err = net.FilePacketConn(files[1]); err != nil {
		return nil, errors.Join(err, a.Streams.Close())
	}
	return a, nil
}

// Destination returns the address that the guest dialled, for a connection accepted from Streams.
func Destination(conn net.Conn) (netip.AddrPort, error) {
	return netip.ParseAddrPort(conn.LocalAddr().String())
}
