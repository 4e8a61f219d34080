package apikey

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/textfile/textfiletest"
)

func FuzzKeyFile(f *testing.F) {
	key := Derive("a", "b")
	for _, text := range []string{key, " " + key + "\n\n", key + "\n" + key, "short", tokenPrefix + key} {
		f.Add(text)
	}
	path := filepath.Join(f.TempDir(), "key")
	f.Fuzz(func(t *testing.T, text string) {
		read := func(saved []byte) string {
			require.NoError(t, os.WriteFile(path, saved, 0o600))
			secret, _ := Read(path)
			return secret
		}
		secret := read([]byte(text))
		if secret != "" {
			require.GreaterOrEqual(t, len(secret), minLength)
			require.True(t, ids.Key.Is(ID(secret)))
		}
		for how, saved := range textfiletest.OnWindows(text) {
			require.Equal(t, secret, read(saved), how)
		}
	})
}

func FuzzMask(f *testing.F) {
	f.Add("Bearer ", "\n", "salt")
	f.Add("cpk_0123456789", "", "salt")
	f.Fuzz(func(t *testing.T, before, after, salt string) {
		digits := strings.TrimPrefix(Derive("secret", salt), keyPrefix)
		for _, prefix := range []string{keyPrefix, tokenPrefix, "e2b_"} {
			if !strings.Contains(before+after, digits) {
				require.NotContains(t, Mask(before+prefix+digits+after), digits)
			}
		}
	})
}
