package enforcer

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// hostRules indexes host rules by name, wildcard or CIDR, so that a policy is given only the rules that
// match.
type hostRules map[string][]rule

type rule struct {
	*coppicev1.HostRule
	// source is "allow" or "secret".
	source string
}

func newHostRules(allow []*coppicev1.HostRule, bindings []*coppicev1.Binding) hostRules {
	h := hostRules{}
	for _, allowed := range allow {
		h.add(rule{allowed, "allow"})
	}
	type endpoint struct {
		host string
		port uint32
	}
	seen := map[endpoint]bool{}
	for _, binding := range bindings {
		if at := (endpoint{binding.GetHost(), cmp.Or(binding.GetPort(), 443)}); !seen[at] {
			seen[at] = true
			h.add(rule{&coppicev1.HostRule{Host: at.host, Ports: []uint32{at.port}}, "secret"})
		}
	}
	return h
}

func (h hostRules) add(r rule) {
	key := policy.CanonicalHost(r.GetHost())
	if network, ok := policy.ParseNetwork(key); ok {
		key = network.Masked().String()
	}
	h[key] = append(h[key], r)
}

// patterns lists every pattern that matches host, the narrowest first.
func patterns(host string) []string {
	var all []string
	if address, err := netip.ParseAddr(host); err == nil {
		for bits := address.BitLen(); bits >= 0; bits-- {
			all = append(all, netip.PrefixFrom(address, bits).Masked().String())
		}
		return all
	}
	all = append(all, host)
	for i := range len(host) {
		if host[i] == '.' {
			all = append(all, "*"+host[i:])
		}
	}
	return append(all, "*")
}

// namesRealHost reports whether a rule within the synthetic range covers an address.
func (h hostRules) namesRealHost(address netip.Addr) bool {
	for bits := address.BitLen(); policy.IsWithinSyntheticRange(netip.PrefixFrom(address, bits)); bits-- {
		if len(h[netip.PrefixFrom(address, bits).Masked().String()]) > 0 {
			return true
		}
	}
	return false
}

// ports returns the ports that a rule covers. For a rule that covers all other ports, it lists only the
// queried one.
func (h hostRules) ports(pattern string, r rule, queried uint16) []uint32 {
	if !r.GetOtherPorts() {
		return policy.Ports(r.HostRule)
	}
	named := func(other rule) bool { return slices.Contains(policy.Ports(other.HostRule), uint32(queried)) }
	if slices.ContainsFunc(h[pattern], named) {
		return nil
	}
	return []uint32{uint32(queried)}
}

// input is a policy's `input.rules`.
func (h hostRules) input(host string, queried uint16) []any {
	rules := []any{}
	for _, pattern := range patterns(host) {
		for _, r := range h[pattern] {
			ports, methods := []any{}, []any{}
			for _, port := range h.ports(pattern, r, queried) {
				ports = append(ports, int(port))
			}
			if len(ports) == 0 {
				continue
			}
			for _, method := range r.GetMethods() {
				methods = append(methods, strings.ToUpper(method))
			}
			rules = append(rules, map[string]any{
				"source": r.source, "host": policy.CanonicalHost(r.GetHost()), "ports": ports, "methods": methods, "opaque": r.GetOpaque(),
			})
		}
	}
	return rules
}

// opaque reports whether the narrowest rules for a host and port all ask for no inspection. If they
// disagree, as when a secret is bound to the host, the connection is inspected.
func (h hostRules) opaque(host string, port uint16) bool {
	for _, pattern := range patterns(host) {
		found := false
		for _, r := range h[pattern] {
			if slices.Contains(h.ports(pattern, r, port), uint32(port)) {
				if !r.GetOpaque() {
					return false
				}
				found = true
			}
		}
		if found {
			return true
		}
	}
	return false
}
