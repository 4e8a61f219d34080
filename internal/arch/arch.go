// Package arch names the processor architectures of nodes and templates, as Go and OCI images do.
package arch

import (
	"cmp"
	"fmt"
	"regexp"
	"runtime"
)

// The architectures that Coppice runs on.
const (
	AMD64 = "amd64"
	ARM64 = "arm64"
)

// Native is this program's architecture.
const Native = runtime.GOARCH

// Of reads a stored or reported architecture. Releases that ran only on AMD64 recorded none.
func Of(recorded string) string { return cmp.Or(recorded, AMD64) }

var spellings = map[string]*regexp.Regexp{
	AMD64: regexp.MustCompile(`(?i)^(linux/)?(amd64|x86[_-]64)(/v\d)?$`),
	ARM64: regexp.MustCompile(`(?i)^(linux/)?(arm64|aarch64)(/v\d(\.\d)?)?$`),
}

// Parse reads an architecture or a platform, in any of the ways that Docker does.
func Parse(platform string) (string, error) {
	for name, spelling := range spellings {
		if spelling.MatchString(platform) {
			return name, nil
		}
	}
	return "", fmt.Errorf("the platform %.80q is not supported: sandboxes are linux/%s or linux/%s", platform, AMD64, ARM64)
}
