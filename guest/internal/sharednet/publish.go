package sharednet

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"
)

const (
	maxDatagram = 1 << 16
	// replyTime is how long a UDP client's mapping lasts after its last datagram.
	replyTime = 90 * time.Second
	// retryDelay keeps a listener from spinning while there are no descriptors.
	retryDelay = 50 * time.Millisecond
)

// Publish forwards a port of the sandbox to a container, in the background. An unspecified address
// stands for the sandbox's own addresses. A wildcard listener would also answer at containers'
// addresses, and so for a server that has not started yet.
func Publish(protocol string, public, container netip.AddrPort) error {
	addresses := []netip.Addr{public.Addr()}
	switch public.Addr() {
	case netip.IPv4Unspecified():
		addresses, _ = localAddresses()
	case netip.IPv6Unspecified():
		addresses[0] = netip.IPv6Loopback() // Docker asks for each family separately.
	}
	// The container gets its interface only after its ports are published.
	dial := func() (net.Conn, error) {
		server, _ := FindContainer(container.Addr())
		return (&net.Dialer{KeepAlive: -1}).Dial(protocol, netip.AddrPortFrom(server, container.Port()).String())
	}
	for _, address := range addresses {
		switch at := netip.AddrPortFrom(address, public.Port()); protocol {
		case "tcp":
			listener, err := net.ListenTCP(protocol, net.TCPAddrFromAddrPort(at))
			if err != nil {
				return err
			}
			go forwardStreams(listener, dial)
		case "udp":
			listener, err := net.ListenUDP(protocol, net.UDPAddrFromAddrPort(at))
			if err != nil {
				return err
			}
			go forwardDatagrams(listener, dial)
		default:
			return fmt.Errorf("gVisor has no %s", protocol)
		}
	}
	return nil
}

func forwardStreams(listener *net.TCPListener, dial func() (net.Conn, error)) {
	for {
		client, err := listener.AcceptTCP()
		if err != nil {
			time.Sleep(retryDelay)
			continue
		}
		go func() {
			defer client.Close()
			server, err := dial()
			if err != nil {
				return
			}
			defer server.Close()
			var sending sync.WaitGroup
			sending.Go(func() { copyStream(server.(*net.TCPConn), client) })
			copyStream(client, server.(*net.TCPConn))
			sending.Wait()
		}()
	}
}

func copyStream(to, from *net.TCPConn) {
	if _, err := io.Copy(to, from); err != nil {
		_ = to.Close()
	}
	_ = to.CloseWrite()
}

func forwardDatagrams(listener *net.UDPConn, dial func() (net.Conn, error)) {
	var servers sync.Map // by client
	for datagram := make([]byte, maxDatagram); ; {
		n, client, err := listener.ReadFromUDPAddrPort(datagram)
		if err != nil {
			time.Sleep(retryDelay)
			continue
		}
		known, _ := servers.Load(client)
		server, ok := known.(net.Conn)
		if !ok {
			if server, err = dial(); err != nil {
				continue
			}
			servers.Store(client, server)
			go func() {
				defer server.Close()
				defer servers.Delete(client)
				for reply := make([]byte, maxDatagram); ; {
					n, err := server.Read(reply)
					if err != nil {
						return
					}
					_, _ = listener.WriteToUDPAddrPort(reply[:n], client)
				}
			}()
		}
		_ = server.SetReadDeadline(time.Now().Add(replyTime))
		_, _ = server.Write(datagram[:n])
	}
}
