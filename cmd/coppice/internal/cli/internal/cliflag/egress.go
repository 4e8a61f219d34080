package cliflag

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/coppice/coppice/cmd/coppice/internal/preset"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const opaquePrefix = "tcp://"

// AddEgress adds --allow, --secret and --policy.
func AddEgress(flags *pflag.FlagSet, egress *coppicev1.Egress) {
	flags.Var((*HostRules)(&egress.Allow), "allow",
		"allow a host: NAME, *.NAME, an address or a CIDR, with :PORT,PORT after it and 'GET,HEAD ' before it;\n"+
			"tcp://HOST:PORT without inspection; @PRESET (repeatable)")
	flags.StringArrayVar(&egress.Secrets, "secret", nil, "grant the secret `NAME`, which allows its hosts and puts a placeholder in $NAME (repeatable)")
	flags.StringVar(&egress.Policy, "policy", "", "let the policy `NAME` decide, in place of the built-in one: yours, @package-registries, @read-only or @ask-before-write")
}

// HostRules collects rules that are written [METHOD,... ][tcp://]HOST[:PORT,...] or @PRESET.
type HostRules []*coppicev1.HostRule

// Type implements pflag.Value.
func (r *HostRules) Type() string { return "HOST" }

// String implements pflag.Value.
func (r *HostRules) String() string {
	texts := make([]string, len(*r))
	for i, rule := range *r {
		texts[i] = FormatRule(rule)
	}
	return strings.Join(texts, "; ")
}

// Set implements pflag.Value.
func (r *HostRules) Set(text string) error {
	if name, ok := strings.CutPrefix(text, "@"); ok {
		rules, err := preset.Rules(name)
		*r = append(*r, rules...)
		return err
	}
	words := strings.Fields(strings.ToLower(text))
	if len(words) == 0 || len(words) > 2 {
		return errors.New("write it as HOST, HOST:PORT or 'GET,HEAD HOST'")
	}
	rule := &coppicev1.HostRule{}
	if len(words) == 2 {
		rule.Methods = strings.Split(strings.ToUpper(words[0]), ",")
	}
	var target string
	if target, rule.Opaque = strings.CutPrefix(words[len(words)-1], opaquePrefix); strings.Contains(target, "://") {
		return errors.New("give the host alone, not a URL")
	}
	host, ports, hasPorts := strings.Cut(target, ":")
	if rule.Opaque && !hasPorts {
		return errors.New("name the port that goes uninspected, as in tcp://db.example.com:5432")
	}
	rule.Host = host
	if rule.OtherPorts = ports == "*"; rule.GetOtherPorts() {
		hasPorts = false
	}
	for port := range strings.SplitSeq(ports, ",") {
		number, err := strconv.ParseUint(port, 10, 16)
		if hasPorts && (err != nil || number == 0) {
			return fmt.Errorf("%q is not a port from 1 to 65535", port)
		} else if hasPorts {
			rule.Ports = append(rule.Ports, uint32(number))
		}
	}
	*r = append(*r, rule)
	return nil
}

// FormatRule writes a rule in the form that HostRules accepts.
func FormatRule(rule *coppicev1.HostRule) string {
	text, separator := strings.ToLower(rule.GetHost()), ""
	for _, port := range rule.GetPorts() {
		text, separator = fmt.Sprint(text, cmp.Or(separator, ":"), port), ","
	}
	if rule.GetOtherPorts() {
		text += ":*"
	}
	if rule.GetOpaque() {
		text = opaquePrefix + text
	}
	return strings.TrimSpace(strings.Join(rule.GetMethods(), ",") + " " + text)
}
