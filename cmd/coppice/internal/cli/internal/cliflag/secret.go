package cliflag

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// ScopeForms lists what Scope accepts, for help and errors.
const ScopeForms = "organisation, project:NAME, user:NAME or session:ID"

// Scope is a secret's scope. Its Value is nil for the whole organisation.
type Scope struct{ Value *coppicev1.Scope }

// Type implements pflag.Value.
func (s *Scope) Type() string { return "scope" }

// String implements pflag.Value.
func (s *Scope) String() string { return output.Scope(s.Value) }

// Set implements pflag.Value.
func (s *Scope) Set(text string) error {
	switch kind, name, _ := strings.Cut(text, ":"); {
	case slices.Contains([]string{"organisation", "organization", "org"}, text):
		s.Value = nil
	case kind == "project" && name != "":
		s.Value = &coppicev1.Scope{Within: &coppicev1.Scope_Project{Project: name}}
	case kind == "user" && name != "":
		s.Value = &coppicev1.Scope{Within: &coppicev1.Scope_User{User: name}}
	case kind == "session" && name != "":
		s.Value = &coppicev1.Scope{Within: &coppicev1.Scope_Session{Session: name}}
	default:
		return errors.New("write " + ScopeForms)
	}
	return nil
}

// Rate is a number of uses in a period, such as 100/1m.
type Rate struct{ Value *coppicev1.RateLimit }

// Type implements pflag.Value.
func (r *Rate) Type() string { return "rate" }

// String implements pflag.Value.
func (r *Rate) String() string { return FormatRate(r.Value) }

// Set implements pflag.Value.
func (r *Rate) Set(text string) error {
	count, span, _ := strings.Cut(text, "/")
	if len(span) == 1 {
		span = "1" + span
	}
	uses, err := strconv.ParseUint(count, 10, 32)
	period, ok := ParseDuration(span)
	if err != nil || !ok || uses == 0 || period < time.Second {
		return errors.New("write uses and a period of a second or more, such as 100/1m or 5000/d")
	}
	r.Value = &coppicev1.RateLimit{Uses: uint32(uses), Period: durationpb.New(period)}
	return nil
}

// FormatRate writes a limit in the form that Rate accepts.
func FormatRate(limit *coppicev1.RateLimit) string {
	if limit == nil {
		return ""
	}
	return fmt.Sprint(limit.GetUses(), "/", limit.GetPeriod().AsDuration())
}
