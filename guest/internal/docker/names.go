package docker

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/coppice/coppice/guest/internal/sharednet"
)

const (
	maxMessage      = 4096
	upstreamTimeout = 5 * time.Second
	// defaultNetwork is the one on which Docker resolves no names.
	defaultNetwork = "bridge"
)

// nameServer does the job of Docker's, which would need the container's own network namespace.
type nameServer struct {
	network
	engine *engine
}

func (s nameServer) serve(conn *net.UDPConn) {
	for {
		query := make([]byte, maxMessage)
		n, client, err := conn.ReadFromUDP(query)
		if err != nil {
			continue // A reply was refused.
		}
		go func() {
			if reply, err := s.answer(query[:n]); err == nil {
				_, _ = conn.WriteToUDP(reply, client)
			}
		}()
	}
}

func (s nameServer) answer(query []byte) ([]byte, error) {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	if err != nil {
		return nil, err
	}
	question, err := parser.Question()
	if err != nil {
		return nil, err
	}
	header.Response, header.RecursionAvailable = true, true
	reply := dnsmessage.Message{Header: header, Questions: []dnsmessage.Question{question}}
	all, err := s.engine.containers(s.Container)
	addresses := resolve(strings.TrimSuffix(question.Name.String(), "."), all[s.Container], all)
	switch {
	case err != nil || len(addresses) == 0 && !all[s.Container].external:
		reply.RCode = dnsmessage.RCodeServerFailure
	case len(addresses) == 0:
		return s.forward(query)
	case question.Type == dnsmessage.TypeA:
		for _, address := range addresses {
			reply.Answers = append(reply.Answers, dnsmessage.Resource{
				Header: dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET}, Body: &dnsmessage.AResource{A: address.As4()},
			})
		}
	}
	return reply.Pack()
}

// resolve returns the addresses of the containers that have a name on one of own's networks.
func resolve(name string, own container, all map[string]container) (addresses []netip.Addr) {
	for network, ownEndpoint := range own.NetworkSettings.Networks {
		wanted := []string{name, strings.TrimSuffix(name, "."+network)}
		for _, link := range ownEndpoint.Links {
			if target, alias, _ := strings.Cut(link, ":"); strings.EqualFold(alias, name) {
				wanted = append(wanted, target)
			}
		}
		isWanted := func(name string) bool {
			return slices.ContainsFunc(wanted, func(w string) bool { return strings.EqualFold(w, name) })
		}
		for _, other := range all {
			e := other.NetworkSettings.Networks[network]
			names := slices.Concat(e.DNSNames, e.Aliases, []string{strings.TrimPrefix(other.Name, "/")})
			if network != defaultNetwork && e.IPAddress.Is4() && slices.ContainsFunc(names, isWanted) {
				// What an alias stands for may since have become another container's alias.
				server := e.IPAddress
				if _, isAlias := sharednet.ResolveAlias(server); !isAlias {
					server, _ = sharednet.FindContainer(server)
				}
				addresses = append(addresses, server)
			}
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses)
}

func (s nameServer) forward(query []byte) ([]byte, error) {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(s.Upstream, 53)))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(upstreamTimeout))
	if _, err := conn.Write(query); err != nil {
		return nil, err
	}
	reply := make([]byte, maxMessage)
	n, err := conn.Read(reply)
	return reply[:n], err
}
