package resolver

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"

	"github.com/coppice/coppice/internal/policy"
)

const (
	maxQuerySize = 1500
	maxInFlight  = 32
	idleTimeout  = 30 * time.Second
	// durableTTL is in seconds. An address that is not saved gets a TTL of zero.
	durableTTL = 60
)

// Server answers one guest's queries.
type Server struct {
	AddressMap *AddressMap
	// Allowed decides on a lookup. A denied name gets an address too, because DNS cannot carry a reason.
	// The agent is told the reason when it connects.
	Allowed func(ctx context.Context, name string) bool
}

// ServePackets answers over UDP until conn is closed.
func (s *Server) ServePackets(ctx context.Context, conn net.PacketConn) {
	var answering errgroup.Group
	answering.SetLimit(maxInFlight)
	for {
		query := make([]byte, maxQuerySize)
		n, guest, err := conn.ReadFrom(query)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		answering.Go(func() error {
			if reply := s.Answer(ctx, query[:n]); reply != nil {
				_, _ = conn.WriteTo(reply, guest)
			}
			return nil
		})
	}
}

// ServeStream answers over TCP until the guest has finished.
func (s *Server) ServeStream(ctx context.Context, conn net.Conn) {
	framed, query := &dns.Conn{Conn: conn}, make([]byte, maxQuerySize)
	for conn.SetDeadline(time.Now().Add(idleTimeout)) == nil {
		n, err := framed.Read(query)
		if err != nil {
			return
		}
		reply := s.Answer(ctx, query[:n])
		if reply == nil {
			return
		}
		if _, err := framed.Write(reply); err != nil {
			return
		}
	}
}

// Answer returns the reply to a packet, or nil if the packet is not a query.
func (s *Server) Answer(ctx context.Context, packet []byte) []byte {
	var query, reply dns.Msg
	if query.Unpack(packet) != nil || query.Response {
		return nil
	}
	reply.SetReply(&query)
	reply.RecursionAvailable, reply.Compress = true, true
	switch {
	case query.Opcode != dns.OpcodeQuery:
		reply.Rcode = dns.RcodeNotImplemented
	case len(query.Question) != 1:
		reply.Rcode = dns.RcodeFormatError
	case !policy.IsDNSName(query.Question[0].Name):
		reply.Rcode = dns.RcodeNameError
	case query.Question[0].Qtype == dns.TypeA && query.Question[0].Qclass == dns.ClassINET:
		reply.Answer, reply.Rcode = s.lookUp(ctx, query.Question[0].Name)
	}
	packed, err := reply.Pack()
	if err != nil {
		return nil
	}
	return packed
}

func (s *Server) lookUp(ctx context.Context, asked string) ([]dns.RR, int) {
	name := policy.CanonicalHost(asked)
	address, durable, err := s.AddressMap.Address(ctx, name, s.Allowed(ctx, name))
	if err != nil {
		return nil, dns.RcodeServerFailure
	}
	header := dns.RR_Header{Name: asked, Rrtype: dns.TypeA, Class: dns.ClassINET}
	if durable {
		header.Ttl = durableTTL
	}
	return []dns.RR{&dns.A{Hdr: header, A: address.AsSlice()}}, dns.RcodeSuccess
}
