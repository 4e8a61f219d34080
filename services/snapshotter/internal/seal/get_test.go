package seal

import (
	"bytes"
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// corruptingBackend corrupts the first badReads reads of its only object.
type corruptingBackend struct {
	bucket.Backend
	object   []byte
	badReads int
}

func (n *corruptingBackend) Read(context.Context, *storagev1.GetRequest, []byte) ([]byte, string, error) {
	data := bytes.Clone(n.object)
	if n.badReads--; n.badReads >= 0 {
		data[len(data)/2]++
	}
	return data, "1", nil
}

func TestObjectCorruptedInTransitIsReadAgain(t *testing.T) {
	object, err := Encode("claim", &storedv1.Claim{Generation: 7})
	require.NoError(t, err)
	for badReads, damaged := range map[int]bool{MaxReads - 1: false, MaxReads: true} {
		got, _, err := Get(t.Context(), &bucket.Bucket{Backend: &corruptingBackend{object: object, badReads: badReads}}, "claim")
		require.NoError(t, err)
		assert.Equal(t, damaged, IsDamaged(Decode("claim", got, &storedv1.Claim{})), badReads)
	}
}
