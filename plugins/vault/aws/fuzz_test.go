package main

import (
	"crypto/sha256"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// The test adds a valid checksum, so that the fuzzer reaches the decoding behind it.
func FuzzWrapped(f *testing.F) {
	f.Add([]byte("\x01"+`{"key_name": "a", "key_arn": "b", "key_created": 1, "blob": "AQID"}`), uint(3))
	f.Add([]byte("\x02newer"), uint(0))
	f.Fuzz(func(t *testing.T, content []byte, at uint) {
		sum := sha256.Sum256(content)
		encoded := slices.Concat(content, sum[:])
		if w, format := decodeWrapped(encoded); format == wrappedFormat {
			written, err := w.encode()
			require.NoError(t, err)
			again, _ := decodeWrapped(written)
			require.Equal(t, w, again)
		}
		encoded[at%uint(len(encoded))] ^= 1
		_, format := decodeWrapped(encoded)
		require.Zero(t, format, "damage is not another format")
	})
}
