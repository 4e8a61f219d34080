package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func load(t *testing.T, text string) (Config, error) {
	path := filepath.Join(t.TempDir(), "config.yaml")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	c := Default()
	return c, c.Load(path)
}

func TestFileSavedOnWindowsReadsLikeACleanOne(t *testing.T) {
	c, err := load(t, "\ufeff\r\nnode:\r\n\r\n  min_free_disk: 2gib\r\n")
	require.NoError(t, err)
	want := Default()
	want.Node.MinFreeDisk = 2 << 30
	require.Equal(t, want, c)
}

func TestBadFileIsRefusedWithItsCause(t *testing.T) {
	for text, want := range map[string]string{
		"node:\n  pool_sise: 2\n":                     "line 2: field pool_sise",
		"node:\n  min_free_disk: lots\n":              `line 2: "lots" is not a size`,
		"node:\n  pool_size: -1\n":                    "node.pool_size",
		"scheduler:\n  tls: {cert_file: a}\n":         "both cert_file and key_file",
		"scheduler:\n  default_size: {memory: 1.5}\n": "whole MiB",
	} {
		_, err := load(t, text)
		require.ErrorContains(t, err, want)
	}
}
