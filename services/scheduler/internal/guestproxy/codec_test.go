package guestproxy

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestTheLimitOfAGuestsEntries(t *testing.T) {
	var reply guestv1.ListDirectoryResponse
	decode := func(entries int) error {
		one, err := proto.Marshal(&guestv1.ListDirectoryResponse{Files: []*v1.FileInfo{{}}})
		require.NoError(t, err)
		return guestCodec{}.Unmarshal(mem.BufferSlice{mem.SliceBuffer(bytes.Repeat(one, entries))}, &reply)
	}
	assert.ErrorContains(t, decode(16_385), "over 16384 entries")
	assert.Empty(t, reply.GetFiles())
	require.NoError(t, decode(16_384))
	assert.Len(t, reply.GetFiles(), 16_384)
}
