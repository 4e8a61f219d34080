package sandbox

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"go4.org/netipx"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Policy is the name of the organisation's policy that applies to E2B sandboxes, if it exists.
const Policy = "e2b"

var (
	allAddresses = netip.MustParsePrefix("0.0.0.0/0")
	// reference matches a placeholder in a header's value that E2B would fill in, such as a secret.
	reference = regexp.MustCompile(`\$\{e2b\.([^}]*)\}`)
)

// Network is E2B's description of a sandbox's traffic.
type Network struct {
	AllowOut []string               `json:"allowOut,omitempty"`
	DenyOut  []string               `json:"denyOut,omitempty"`
	Rules    map[string][]Transform `json:"rules,omitempty"`

	AllowPublicTraffic *bool    `json:"allowPublicTraffic,omitempty"`
	MaskRequestHost    string   `json:"maskRequestHost,omitempty"`
	HTTPSPorts         []uint16 `json:"httpsPorts,omitempty"`

	// These are not supported, and are decoded only to be refused.
	EgressProxy map[string]json.RawMessage `json:"egressProxy,omitempty"`
	DNSServers  []string                   `json:"dnsServers,omitempty"`
}

// Transform sets headers in the requests to a host.
type Transform struct {
	Transform struct {
		Headers map[string]string `json:"headers,omitempty"`
	} `json:"transform"`
}

func (n Network) isPublic() bool { return n.AllowPublicTraffic == nil || *n.AllowPublicTraffic }

// SecretName returns Coppice's name for an E2B secret, whose own name may not be a valid variable
// name.
func SecretName(name string) string {
	return fmt.Sprintf("E2B_SECRET_%.12X", sha256.Sum256([]byte(strings.ToLower(name))))
}

// Egress converts a sandbox's settings to egress rules.
func (all *Sandboxes) Egress(ctx context.Context, settings Settings) (*coppicev1.Egress, error) {
	network, egress := settings.Network, &coppicev1.Egress{ResetDenied: true}
	if len(network.EgressProxy) > 0 || len(network.DNSServers) > 0 {
		return nil, status.Error(codes.Unimplemented, "Coppice has no egressProxy or dnsServers: its gateway resolves names and dials by itself")
	}
	hosts, err := network.reachable(settings.Internet == nil || *settings.Internet)
	if err != nil {
		return nil, err
	}
	// HTTP and HTTPS are inspected, so that policies see each request and headers can be set.
	for _, host := range hosts {
		egress.Allow = append(egress.Allow, &coppicev1.HostRule{Host: host}, &coppicev1.HostRule{Host: host, OtherPorts: true, Opaque: true})
	}
	for _, host := range slices.Sorted(maps.Keys(network.Rules)) {
		for _, rule := range network.Rules[host] {
			for _, name := range slices.Sorted(maps.Keys(rule.Transform.Headers)) {
				if err := addHeader(egress, host, name, rule.Transform.Headers[name]); err != nil {
					return nil, err
				}
			}
		}
	}
	switch _, err := all.Client.Policies.GetPolicy(ctx, &coppicev1.GetPolicyRequest{Name: Policy}); status.Code(err) {
	case codes.OK:
		egress.Policy = Policy
	case codes.NotFound:
	default:
		return nil, err
	}
	return egress, nil
}

// reachable returns the allowed hosts, in the syntax of rules. A rule for a name ignores the
// address that it resolves to, so once any address is denied, only explicitly listed names are
// allowed.
func (n Network) reachable(internet bool) ([]string, error) {
	var addresses netipx.IPSetBuilder
	var hosts []string
	if internet {
		addresses.AddPrefix(allAddresses)
	}
	if internet && len(n.DenyOut) == 0 {
		hosts = append(hosts, "*")
	}
	for _, text := range n.DenyOut {
		denied, ok := policy.ParseNetwork(text)
		if !ok {
			return nil, status.Errorf(codes.InvalidArgument, "denyOut takes addresses and CIDRs, not %.300q", text)
		}
		addresses.RemovePrefix(denied.Masked())
	}
	for _, text := range n.AllowOut {
		switch allowed, ok := policy.ParseNetwork(text); {
		case !ok:
			hosts = append(hosts, text)
		case policy.IsWithinSyntheticRange(allowed):
			// The gateway needs this rule as it is, not merged into a wider one.
			hosts = append(hosts, allowed.Masked().String())
		case allowed == allAddresses:
			hosts = append(hosts, "*")
			fallthrough
		case allowed.Addr().Is4():
			addresses.AddPrefix(allowed.Masked())
		}
	}
	set, err := addresses.IPSet()
	for _, prefix := range set.Prefixes() {
		hosts = append(hosts, prefix.String())
	}
	return hosts, err
}

// translateMissingSecret rewrites the error for a missing secret to use its E2B name. It also
// changes the code, since the SDKs take NotFound to mean the sandbox.
func (n Network) translateMissingSecret(err error) error {
	if status.Code(err) != codes.NotFound {
		return err
	}
	rules, _ := json.Marshal(n.Rules) // Plain data always encodes.
	for _, found := range reference.FindAllStringSubmatch(string(rules), -1) {
		if name := strings.TrimPrefix(found[1], "secrets."); strings.Contains(err.Error(), SecretName(name)) {
			return status.Errorf(codes.InvalidArgument, "there is no secret %q: create it first", name)
		}
	}
	return err
}

func addHeader(egress *coppicev1.Egress, host, name, value string) error {
	rule := &coppicev1.HeaderRule{Host: host, Name: name}
	references := reference.FindAllStringSubmatch(value, -1)
	for i, text := range reference.Split(value, -1) {
		if text != "" {
			rule.Value = append(rule.Value, &coppicev1.HeaderPart{Part: &coppicev1.HeaderPart_Text{Text: text}})
		}
		if i == len(references) {
			break
		}
		secret, ok := strings.CutPrefix(references[i][1], "secrets.")
		if !ok {
			return status.Errorf(codes.Unimplemented, "Coppice fills in only ${e2b.secrets.NAME}, not %.100s", references[i][0])
		}
		secret = SecretName(secret)
		rule.Value = append(rule.Value, &coppicev1.HeaderPart{Part: &coppicev1.HeaderPart_Secret{Secret: secret}})
		if !slices.Contains(egress.GetSecrets(), secret) {
			egress.Secrets = append(egress.Secrets, secret)
		}
	}
	egress.Headers = append(egress.Headers, rule)
	return nil
}
