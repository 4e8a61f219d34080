package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const maxNameLength = 253

var (
	// The last label must not start with a digit, or some resolvers would parse the name as an
	// address.
	namePattern   = regexp.MustCompile(`^([A-Za-z0-9_-]{1,63}\.)*[A-Za-z_][A-Za-z0-9_-]{0,62}$`)
	methodPattern = regexp.MustCompile(`^[A-Za-z][A-Za-z-]{0,31}$`)
)

// SyntheticRange holds the addresses that a guest's lookups get. Programs' guards against request forgery
// refuse all of IANA's special-purpose ranges, so it is an ordinary one: the US Department of Defense's,
// with no known public hosts. Of its like, 25/8, 26/8 and 28/8 are taken by VPNs and proxies, which might
// run in a guest. Suspended guests have these addresses cached, so they must stay valid.
var SyntheticRange = netip.MustParsePrefix("29.0.0.0/8")

// IsWithinSyntheticRange reports whether a rule for a network picks out addresses of SyntheticRange, as
// one for 0.0.0.0/0 does not. Such a rule says that real hosts have those addresses.
func IsWithinSyntheticRange(network netip.Prefix) bool {
	return network.Bits() >= SyntheticRange.Bits() && SyntheticRange.Contains(network.Addr())
}

// CanonicalHost returns a host as policies see it: in lower case, with no final dot.
func CanonicalHost(host string) string {
	return strings.ToLower(strings.TrimSuffix(host, "."))
}

// IsDNSName reports whether host is a DNS name in ASCII, and not an address.
func IsDNSName(host string) bool {
	host = strings.TrimSuffix(host, ".")
	return len(host) <= maxNameLength && namePattern.MatchString(host)
}

// Ports returns the ports that a rule lists, or the default ones.
func Ports(rule *coppicev1.HostRule) []uint32 {
	if len(rule.GetPorts()) == 0 && !rule.GetOtherPorts() {
		return []uint32{80, 443}
	}
	return rule.GetPorts()
}

// CheckRules returns an INVALID_ARGUMENT error for the first invalid rule.
func CheckRules(rules []*coppicev1.HostRule) error {
	type endpoint struct {
		host string
		port uint32
	}
	opaque := map[endpoint]bool{}
	for _, rule := range rules {
		if err := checkRule(rule); err != nil {
			return status.Errorf(codes.InvalidArgument, "cannot allow %q: %v", rule.GetHost(), err)
		}
		for _, port := range Ports(rule) {
			at := endpoint{CanonicalHost(rule.GetHost()), port}
			if was, seen := opaque[at]; seen && was != rule.GetOpaque() {
				return status.Errorf(codes.InvalidArgument, "port %d of %s is allowed both opaque and inspected; keep one of the two rules", port, at.host)
			}
			opaque[at] = rule.GetOpaque()
		}
	}
	return nil
}

func checkRule(rule *coppicev1.HostRule) error {
	if rule.GetOpaque() && len(rule.GetMethods()) > 0 {
		return errors.New("the methods in an opaque connection cannot be seen; leave out one or the other")
	}
	if rule.GetOtherPorts() && len(rule.GetPorts()) > 0 {
		return errors.New("a rule for all other ports cannot also list ports")
	}
	for _, method := range rule.GetMethods() {
		if !methodPattern.MatchString(method) {
			return fmt.Errorf("%q is not an HTTP method such as GET", method)
		}
	}
	for _, port := range rule.GetPorts() {
		if port < 1 || port > 65535 {
			return fmt.Errorf("%d is not a port from 1 to 65535", port)
		}
	}
	return checkHost(rule.GetHost())
}

func checkHost(host string) error {
	network, isNetwork := ParseNetwork(host)
	switch {
	case host == "*" || IsDNSName(strings.TrimPrefix(host, "*.")):
		return nil
	case isNetwork && !network.Addr().Is4():
		return errors.New("sandboxes have no IPv6; allow the host by name")
	case isNetwork && network != network.Masked():
		return fmt.Errorf("the CIDR has bits set past its length; write %s", network.Masked())
	case isNetwork:
		return nil
	case strings.Contains(host, "://"):
		return errors.New("give the host alone, with no scheme or path")
	case strings.Contains(strings.TrimPrefix(host, "*."), "*"):
		return errors.New("a wildcard stands for whole labels at the start, as in *.example.com")
	}
	return errors.New("a host is a name in ASCII (xn-- for other scripts), *.NAME, *, an IPv4 address or a CIDR")
}

// ParseNetwork parses a rule's host as an IP address or a CIDR, and reports whether it is one.
func ParseNetwork(host string) (netip.Prefix, bool) {
	if address, err := netip.ParseAddr(host); err == nil {
		return netip.PrefixFrom(address, address.BitLen()), true
	}
	network, err := netip.ParsePrefix(host)
	return network, err == nil
}
