package upstream

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNormalisePath(t *testing.T) {
	for raw, want := range map[string]string{
		"/": "/", "/a/": "/a/", "//a///b": "/a/b", "/a/./b/../c": "/a/c", "/../../a": "/a", "/a/b/..": "/a/", "/a/%2E%2e/b": "/b",
		"/%41%7e": "/A~", "/@scope%2fname": "/@scope%2Fname", "/a%40b": "/a%40b", "/ü |": "/%C3%BC%20%7C", "/%252e%252e": "/%252e%252e", "/a..b/...": "/a..b/...",
		"": "", "a": "", "/%": "", "/%4": "", "/%zz": "", "/a%00": "", "/a/..%2Fb": "", `/a\..\b`: "", "/a/..;x/b": "",
	} {
		got, err := NormalisePath(raw)
		assert.Equal(t, want, got, raw)
		assert.Equal(t, want == "", err != nil, raw)
	}
}
