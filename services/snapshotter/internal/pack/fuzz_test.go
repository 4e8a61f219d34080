package pack

import (
	"context"
	"crypto/sha256"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// memoryBackend is a bucket that is fast enough for fuzzing.
type memoryBackend struct {
	bucket.Backend
	objects map[string][]byte
}

func (m memoryBackend) Put(context.Context, string, []byte) (string, error) { return "1", nil }

func (m memoryBackend) Read(_ context.Context, request *storagev1.GetRequest, buffer []byte) ([]byte, string, error) {
	data := m.objects[request.GetKey()]
	data = data[min(request.GetOffset(), uint64(len(data))):]
	return append(buffer, data[:min(request.GetLength(), uint64(len(data)))]...), "1", nil
}

// Any node can write a validly encrypted index. Whatever it says, a chunk is either read as it was
// written or reported as damaged, and no read is larger than a pack.
func FuzzPack(f *testing.F) {
	const name = bucket.Pack("operator/A")
	key := seal.NewKey([seal.KeySize]byte{1})
	shared, err := NewShared()
	require.NoError(f, err)
	data, index := []byte(header), &storedv1.Index{}
	var ids []seal.ID
	for _, chunk := range []string{"one", "two", "three"} {
		id, start := key.ID(sha256.Sum256([]byte(chunk))), len(data)
		data = key.PackCipher(name.Data()).Seal(data, uint32(start), shared.encoder.EncodeAll([]byte(chunk), nil), id[:])
		ids, index.Ids, index.Lengths = append(ids, id), append(index.Ids, id[:]...), append(index.Lengths, uint32(len(data)-start))
	}
	for _, lengths := range [][]uint32{index.GetLengths(), {1, 0, 1}, {1<<32 - 4, 8, 1}} {
		encoded, err := proto.Marshal(&storedv1.Index{Ids: index.GetIds(), Lengths: lengths})
		require.NoError(f, err)
		f.Add(encoded, data)
	}

	f.Fuzz(func(t *testing.T, encoded, pack []byte) {
		var given storedv1.Index
		if proto.Unmarshal(encoded, &given) != nil {
			return
		}
		sealed, err := key.Encode(name.Index(), nil, &given)
		require.NoError(t, err)
		shared.indexCache.remove(name)
		reader := shared.NewReader(&bucket.Bucket{Backend: memoryBackend{objects: map[string][]byte{name.Index(): sealed, name.Data(): pack}}}, seal.Keys{bucket.Operator: key})

		read := 0
		found, err := reader.Locate(t.Context(), ids, []bucket.Pack{name})
		require.True(t, err == nil || seal.IsDamaged(err), "%v", err)
		for _, chunks := range Ranges(found) {
			for _, chunk := range chunks {
				require.LessOrEqual(t, uint64(chunk.offset)+uint64(chunk.length), uint64(maxSize))
			}
			err := reader.Read(t.Context(), chunks, func(id seal.ID, content []byte) error {
				require.Equal(t, id, key.ID(sha256.Sum256(content)))
				read++
				return nil
			})
			require.True(t, err == nil || seal.IsDamaged(err), "%v", err)
		}
		if proto.Equal(index, &given) && slices.Equal(pack, data) {
			require.Equal(t, len(ids), read)
		}
	})
}
