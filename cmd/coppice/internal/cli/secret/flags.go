package secret

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/preset"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var secretName = regexp.MustCompile(`^[A-Za-z_]\w{0,63}$`)

// secretFlags describe everything about a secret except its value.
type secretFlags struct {
	hosts, presets, methods, paths []string
	header, query, formField       string
	basic                          bool
	scope                          cliflag.Scope
	expires                        cliflag.Time
	rate                           cliflag.Rate
}

func addSecretFlags(cmd *cobra.Command) *secretFlags {
	f, flags := &secretFlags{}, cmd.Flags()
	flags.SortFlags = false
	flags.StringSliceVar(&f.hosts, "host", nil, "a `HOST[:PORT]` that it may go to, or *.DOMAIN (repeatable)")
	flags.StringSliceVar(&f.presets, "preset", nil, "the hosts and positions of a `service` that 'coppice preset ls' shows")
	flags.StringVar(&f.header, "header", "", "it goes in the header of this `name` (default Authorization, with Basic)")
	flags.BoolVar(&f.basic, "basic", false, "it goes in Basic authentication")
	flags.StringVar(&f.query, "query", "", "it goes in the query parameter of this `name`")
	flags.StringVar(&f.formField, "form-field", "", "it goes in a posted form's field of this `name`")
	flags.StringSliceVar(&f.methods, "method", nil, "only requests of this `method` (repeatable)")
	flags.StringArrayVar(&f.paths, "path", nil, "only requests for this `path`, or for all under PATH/* (repeatable)")
	flags.Var(&f.scope, "scope", "the sessions that it is for: "+cliflag.ScopeForms)
	flags.Var(&f.expires, "expires", "when it stops working: in 90m or 30d, or at a date or an RFC 3339 time")
	flags.Var(&f.rate, "rate", "how often all sessions together may use it, such as 100/1m")
	return f
}

func (f *secretFlags) secret(name string) (*coppicev1.Secret, error) {
	positions := f.positions()
	switch {
	case !secretName.MatchString(name):
		return nil, errors.New("a secret is named like an environment variable, such as MY_TOKEN: up to 64 letters, digits and underscores, and no digit first")
	case len(f.hosts) == 0 && len(f.presets) == 0:
		return nil, errors.New("say where the secret may go, with --host or --preset")
	case len(f.hosts) == 0 && len(positions) > 0:
		return nil, errors.New("a preset has its own positions: --header, --basic, --query and --form-field go with --host")
	case len(positions) == 0:
		f.header = "Authorization"
	}
	secret := &coppicev1.Secret{Name: name, Scope: f.scope.Value, ExpireTime: f.expires.Value, RateLimit: f.rate.Value}
	for _, host := range f.hosts {
		host, port, err := splitPort(host)
		if err != nil {
			return nil, err
		}
		for _, binding := range f.positions() {
			binding.Host, binding.Port = host, port
			secret.Bindings = append(secret.Bindings, binding)
		}
	}
	for _, service := range f.presets {
		bindings, err := preset.Bindings(strings.TrimPrefix(service, "@"))
		if err != nil {
			return nil, err
		}
		secret.Bindings = append(secret.Bindings, bindings...)
	}
	for _, binding := range secret.GetBindings() {
		binding.Methods, binding.Paths = slices.Clone(f.methods), slices.Clone(f.paths)
	}
	return secret, nil
}

// positions returns a new binding, without a host, for each that was asked for.
func (f *secretFlags) positions() (bindings []*coppicev1.Binding) {
	if f.header != "" {
		bindings = append(bindings, &coppicev1.Binding{Position: &coppicev1.Binding_Header{Header: f.header}})
	}
	// Basic authentication is that same header, encoded.
	if f.basic || strings.EqualFold(f.header, "Authorization") {
		bindings = append(bindings, &coppicev1.Binding{Position: &coppicev1.Binding_BasicAuth{BasicAuth: true}})
	}
	if f.query != "" {
		bindings = append(bindings, &coppicev1.Binding{Position: &coppicev1.Binding_QueryParameter{QueryParameter: f.query}})
	}
	if f.formField != "" {
		bindings = append(bindings, &coppicev1.Binding{Position: &coppicev1.Binding_FormField{FormField: f.formField}})
	}
	return bindings
}

func splitPort(text string) (string, uint32, error) {
	if !strings.Contains(text, ":") {
		return text, 0, nil
	}
	host, digits, _ := net.SplitHostPort(text)
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || port == 0 {
		return "", 0, fmt.Errorf("%q is not a host: write api.example.com or api.example.com:8443", text)
	}
	return host, uint32(port), nil
}
