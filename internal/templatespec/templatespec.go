// Package templatespec holds the rules for templates' names and defaults, which the scheduler,
// the nodes and the builders share.
package templatespec

import (
	"cmp"
	"maps"
	"regexp"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// Base is the name of the built-in template.
	Base = "base"
	// DefaultTag is the tag of a name that is given without one.
	DefaultTag = "latest"
	// DigestPrefix begins every template's digest.
	DigestPrefix = "sha256:"
)

var fullName = regexp.MustCompile(`^[a-z0-9][a-z0-9._/-]{0,127}:[A-Za-z0-9_][A-Za-z0-9._-]{0,127}$`)

// Canonical adds the default tag to a name that has none, and takes an empty name for Base. It
// leaves a digest unchanged.
func Canonical(template string) string {
	if strings.Contains(template, ":") {
		return template
	}
	return cmp.Or(template, Base) + ":" + DefaultTag
}

// CheckName returns an error unless a caller may give a template this name.
func CheckName(name string) error {
	switch full := Canonical(name); {
	case !fullName.MatchString(full) || strings.HasPrefix(full, DigestPrefix):
		return status.Errorf(codes.InvalidArgument,
			"%.300q is not a template's name: use up to 128 lower-case letters, digits and . / - _, with an optional :TAG", name)
	case strings.HasPrefix(full, Base+":"):
		return status.Errorf(codes.InvalidArgument, "the template %q is built in, and cannot be replaced or removed", Base)
	}
	return nil
}

// StartEnv returns the build-only variables that a start command or a ready check gets: those
// that its session does not set itself.
func StartEnv(buildEnv, sessionEnv map[string]string) map[string]string {
	env := map[string]string{}
	for name, value := range buildEnv {
		if _, set := sessionEnv[name]; !set {
			env[name] = value
		}
	}
	return env
}

// Override returns a copy of defaults in which the fields that are set in over take precedence.
func Override(defaults, over *coppicev1.TemplateDefaults) *coppicev1.TemplateDefaults {
	merged := &coppicev1.TemplateDefaults{
		Env: map[string]string{}, User: cmp.Or(over.GetUser(), defaults.GetUser()), Workdir: cmp.Or(over.GetWorkdir(), defaults.GetWorkdir()),
		StartArgs: defaults.GetStartArgs(), ReadyArgs: defaults.GetReadyArgs(), ReadyTimeout: cmp.Or(over.GetReadyTimeout(), defaults.GetReadyTimeout()),
	}
	maps.Copy(merged.Env, defaults.GetEnv())
	maps.Copy(merged.Env, over.GetEnv())
	merged.BuildEnv = StartEnv(defaults.GetBuildEnv(), over.GetEnv())
	maps.Copy(merged.BuildEnv, over.GetBuildEnv())
	// A new start command drops the old one's ready check.
	if len(over.GetStartArgs()) > 0 {
		merged.StartArgs, merged.ReadyArgs = over.GetStartArgs(), nil
	}
	if len(over.GetReadyArgs()) > 0 {
		merged.ReadyArgs = over.GetReadyArgs()
	}
	return merged
}
