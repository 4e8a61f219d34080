//go:build long

package storage

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// A valid key is a clean path that neither leaves its directory nor names a hidden file.
func FuzzKey(f *testing.F) {
	for _, key := range []string{"packs/org-a/B.pack", "a/../b", ".lock", "a//b", "a\n"} {
		f.Add(key)
	}
	f.Fuzz(func(t *testing.T, key string) {
		if CheckKey(key) == nil {
			require.Equal(t, "/bucket/"+key, filepath.Join("/bucket", key))
			require.False(t, strings.Contains("/"+key, "/."))
		}
	})
}

// appendCodec decodes the same as protobuf does.
func FuzzAppendCodec(f *testing.F) {
	for _, response := range []*storagev1.GetResponse{{}, {Data: []byte("data")}, {Data: []byte("data"), Object: &storagev1.Object{Key: "a"}}} {
		encoded, err := proto.Marshal(response)
		require.NoError(f, err)
		f.Add(encoded, uint8(1))
	}
	f.Fuzz(func(t *testing.T, encoded []byte, size uint8) {
		var message mem.BufferSlice
		for piece := range slices.Chunk(encoded, int(size)+1) {
			message = append(message, mem.SliceBuffer(piece))
		}
		var got, want storagev1.GetResponse
		into := &appendCodec{CodecV2: encoding.GetCodecV2("proto"), buffer: []byte("before")}
		if err := into.Unmarshal(message, &got); proto.Unmarshal(encoded, &want) != nil {
			require.Error(t, err)
		} else {
			require.NoError(t, err)
			require.Equal(t, "before"+string(want.GetData()), string(into.buffer)+string(got.GetData()))
			require.True(t, proto.Equal(want.GetObject(), got.GetObject()))
		}
	})
}
