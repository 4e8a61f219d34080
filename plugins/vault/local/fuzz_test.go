package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A file opens only as it was written, and under its own name.
func FuzzSealedFile(f *testing.F) {
	f.Add([]byte("version\nvalue"), "secrets/a", uint(0), []byte{1})
	f.Add([]byte{}, "keys/a", uint(len(header)), []byte{})
	master := newKey()
	f.Fuzz(func(t *testing.T, content []byte, name string, at uint, tail []byte) {
		sealed, err := seal(master, content, []byte(name))
		require.NoError(t, err)
		opened, err := open(master, sealed, []byte(name))
		require.NoError(t, err)
		require.Equal(t, string(content), string(opened))
		_, err = open(master, sealed, []byte(name+"x"))
		require.Error(t, err)

		changed := append(bytes.Clone(sealed[:at%uint(len(sealed))]), tail...)
		_, err = open(master, changed, []byte(name))
		require.Equal(t, bytes.Equal(changed, sealed), err == nil)
	})
}

// A master key that cannot be read is never replaced.
func FuzzMasterFile(f *testing.F) {
	key := strings.Repeat("k", keySize)
	for _, content := range []string{header + key, header + key + "\n", "cpvault\x02", ""} {
		f.Add(content)
	}
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, content string) {
		v := &fileVault{dir: dir}
		require.NoError(t, os.WriteFile(v.path(masterFile), []byte(content), 0o600))
		if v.loadMaster() == nil {
			require.Len(t, v.master, keySize)
			require.Equal(t, content, header+string(v.master))
		}
		after, err := os.ReadFile(v.path(masterFile))
		require.NoError(t, err)
		require.Equal(t, content, string(after))
	})
}

// Each name has a file of its own, directly in the directory of secrets.
func FuzzSecretName(f *testing.F) {
	for _, name := range []string{"org/a-b/C_1", "a+b", "..", "a/../b"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if file, err := secretFile(name); err == nil {
			require.Equal(t, secretsDir, filepath.Dir(file))
			require.Equal(t, name, strings.ReplaceAll(filepath.Base(file), slash, "/"))
		}
	})
}
