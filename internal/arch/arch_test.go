package arch

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestParseTakesDockersSpellings(t *testing.T) {
	for platform, want := range map[string]string{
		"linux/amd64": AMD64, "x86_64": AMD64, "Linux/x86-64/v3": AMD64, "arm64": ARM64, "linux/aarch64": ARM64, "linux/arm64/v8": ARM64,
		"": "", "linux/arm/v7": "", "windows/amd64": "", "linux/amd64,linux/arm64": "",
	} {
		got, err := Parse(platform)
		assert.Equal(t, want, got, platform)
		assert.Equal(t, want == "", err != nil, platform)
	}
}
