package sharednet

import (
	"net"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
)

// AnswerPings answers echo requests to the container, in the background. gVisor answers local ones
// only for loopback addresses.
func (i Interface) AnswerPings() error {
	conn, err := net.ListenIP("ip4:icmp", &net.IPAddr{IP: i.Address.AsSlice()})
	if err != nil {
		return err
	}
	go func() {
		for packet := make([]byte, maxDatagram); ; {
			n, from, err := conn.ReadFrom(packet)
			if err != nil {
				return
			}
			if message, err := icmp.ParseMessage(ipv4.ICMPTypeEcho.Protocol(), packet[:n]); err == nil && message.Type == ipv4.ICMPTypeEcho {
				message.Type = ipv4.ICMPTypeEchoReply
				reply, _ := message.Marshal(nil) // It was just parsed.
				_, _ = conn.WriteTo(reply, from)
			}
		}
	}()
	return nil
}
