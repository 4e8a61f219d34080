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

// noisy spoils so many reads of its one object.
type noisy struct {
	bucket.Backend
	object []byte
	spoils int
}

func (n *noisy) Read(context.Context, *storagev1.GetRequest, []byte) ([]byte, string, error) {
	data := bytes.Clone(n.object)
	if n.spoils--; n.spoils >= 0 {
		data[len(data)/2]++
	}
	return data, "1", nil
}

func TestAnObjectThatIsSpoiltOnItsWayIsReadAgain(t *testing.T) {
	object, err := Encode("claim", &storedv1.Claim{Generation: 7})
	require.NoError(t, err)
	for spoils, damaged := range map[int]bool{MaxReads - 1: false, MaxReads: true} {
		got, _, err := Get(t.Context(), &bucket.Bucket{Backend: &noisy{object: object, spoils: spoils}}, "claim")
		require.NoError(t, err)
		assert.Equal(t, damaged, IsDamaged(Decode("claim", got, &storedv1.Claim{})), spoils)
	}
}
