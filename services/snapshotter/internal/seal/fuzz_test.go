//go:build long

package seal

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
)

// Anyone who can write to the bucket can recompute a checksum, but still cannot change what is
// read.
func FuzzEnvelope(f *testing.F) {
	const name = "sessions/org-a/b"
	key := NewKey([KeySize]byte{1})
	object, err := key.Encode(name, &storedv1.EntryHead{Serial: 7}, &storedv1.Entry{Data: []byte("secret")})
	require.NoError(f, err)
	f.Add(object[:len(object)-len(checksum(name, nil))])
	f.Add([]byte(magic + "\x01"))
	f.Add([]byte(magic + "\x02newer"))
	f.Fuzz(func(t *testing.T, content []byte) {
		var head storedv1.EntryHead
		var entry storedv1.Entry
		object := slices.Concat(content, checksum(name, content))
		require.True(t, IsDamaged(Decode(name+"x", object, &head)), "the object is at another key")
		require.True(t, IsDamaged(Decode(name, object[1:], &head)))
		if err := key.Decode(name, object, &head, &entry); err != nil {
			require.Contains(t, []codes.Code{codes.DataLoss, codes.FailedPrecondition}, status.Code(err))
			return
		}
		require.EqualValues(t, 7, head.GetSerial())
		require.Equal(t, "secret", string(entry.GetData()))
	})
}
