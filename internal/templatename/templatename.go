// Package templatename holds the rules for templates' names. The configuration uses it, so it must
// not import the public API, which plugins' conformance suites would then depend on.
package templatename

import (
	"cmp"
	"regexp"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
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

// BaseFor names the built-in template of an architecture, or of the default one if that is empty.
func BaseFor(architecture string) string { return Base + ":" + cmp.Or(architecture, DefaultTag) }

// Check returns an error unless a caller may give a template this name.
func Check(name string) error {
	switch full := Canonical(name); {
	case !fullName.MatchString(full) || strings.HasPrefix(full, DigestPrefix):
		return status.Errorf(codes.InvalidArgument,
			"%.300q is not a template's name: use up to 128 lower-case letters, digits and . / - _, with an optional :TAG", name)
	case strings.HasPrefix(full, Base+":"):
		return status.Errorf(codes.InvalidArgument, "the template %q is built in, and cannot be replaced or removed", Base)
	}
	return nil
}
