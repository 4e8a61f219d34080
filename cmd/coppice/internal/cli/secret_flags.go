package cli

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/cmd/coppice/internal/preset"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var secretName = regexp.MustCompile(`^[A-Za-z_]\w{0,63}$`)

// secretFlags describe all of a secret but its value.
type secretFlags struct {
	hosts, presets, methods, paths []string
	header, query, formField       string
	basic                          bool
	scope                          scopeFlag
	expires                        timeFlag
	rate                           rateFlag
}

func addSecretFlags(command *cobra.Command) *secretFlags {
	f, flags := &secretFlags{}, command.Flags()
	flags.SortFlags = false
	flags.StringSliceVar(&f.hosts, "host", nil, "a `HOST[:PORT]` that it may go to, or *.DOMAIN (repeatable)")
	flags.StringSliceVar(&f.presets, "preset", nil, "the hosts and positions of a `service` that 'coppice preset ls' shows")
	flags.StringVar(&f.header, "header", "", "it goes in the header of this `name` (default Authorization, with Basic)")
	flags.BoolVar(&f.basic, "basic", false, "it goes in Basic authentication")
	flags.StringVar(&f.query, "query", "", "it goes in the query parameter of this `name`")
	flags.StringVar(&f.formField, "form-field", "", "it goes in a posted form's field of this `name`")
	flags.StringSliceVar(&f.methods, "method", nil, "only requests of this `method` (repeatable)")
	flags.StringArrayVar(&f.paths, "path", nil, "only requests for this `path`, or for all under PATH/* (repeatable)")
	flags.Var(&f.scope, "scope", "the sessions that it is for: "+scopeForms)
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
	secret := &coppicev1.Secret{Name: name, Scope: f.scope.scope, ExpireTime: f.expires.time, RateLimit: f.rate.limit}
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

const scopeForms = "organisation, project:NAME, user:NAME or session:ID"

type scopeFlag struct{ scope *coppicev1.Scope }

func (s *scopeFlag) Type() string   { return "scope" }
func (s *scopeFlag) String() string { return formatScope(s.scope) }

func (s *scopeFlag) Set(text string) error {
	switch kind, name, _ := strings.Cut(text, ":"); {
	case slices.Contains([]string{"organisation", "organization", "org"}, text):
		s.scope = nil
	case kind == "project" && name != "":
		s.scope = &coppicev1.Scope{Within: &coppicev1.Scope_Project{Project: name}}
	case kind == "user" && name != "":
		s.scope = &coppicev1.Scope{Within: &coppicev1.Scope_User{User: name}}
	case kind == "session" && name != "":
		s.scope = &coppicev1.Scope{Within: &coppicev1.Scope_Session{Session: name}}
	default:
		return errors.New("write " + scopeForms)
	}
	return nil
}

func formatScope(scope *coppicev1.Scope) string {
	switch {
	case scope.GetProject() != "":
		return "project:" + scope.GetProject()
	case scope.GetUser() != "":
		return "user:" + scope.GetUser()
	case scope.GetSession() != "":
		return "session:" + scope.GetSession()
	default:
		return "organisation"
	}
}

type rateFlag struct{ limit *coppicev1.RateLimit }

func (r *rateFlag) Type() string   { return "rate" }
func (r *rateFlag) String() string { return formatRate(r.limit) }

func (r *rateFlag) Set(text string) error {
	count, span, _ := strings.Cut(text, "/")
	if len(span) == 1 {
		span = "1" + span
	}
	uses, err := strconv.ParseUint(count, 10, 32)
	period, ok := parseSpan(span)
	if err != nil || !ok || uses == 0 || period < time.Second {
		return errors.New("write uses and a period of a second or more, such as 100/1m or 5000/d")
	}
	r.limit = &coppicev1.RateLimit{Uses: uint32(uses), Period: durationpb.New(period)}
	return nil
}

func formatRate(limit *coppicev1.RateLimit) string {
	if limit == nil {
		return ""
	}
	return fmt.Sprint(limit.GetUses(), "/", limit.GetPeriod().AsDuration())
}
