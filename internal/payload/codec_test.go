package payload

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Messages are joined, so that fields repeat and replace one another, and then damaged.
func TestDecodesWhatProtobufDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var wire []byte
		for range rapid.IntRange(1, 4).Draw(t, "messages") {
			size := rapid.SampledFrom([]int{0, 1, large - 4, large, 256 << 10, 2 << 20}).Draw(t, "size")
			data := bytes.Repeat([]byte{rapid.ByteRange('a', 'z').Draw(t, "byte")}, size)
			outputs := []*v1.Output{
				{Step: &v1.Output_Stdout{Stdout: data}, Cursor: &v1.Cursor{StdoutOffset: uint64(size)}},
				{Step: &v1.Output_Stderr{Stderr: data}, Cursor: &v1.Cursor{StderrOffset: uint64(size)}},
				{Step: &v1.Output_Process{Process: &v1.Process{Id: string(data)}}},
				{Step: &v1.Output_Gap{Gap: &v1.Gap{StdoutBytes: 1}}},
			}
			encoded, err := Codec{}.Marshal(&guestv1.ReadOutputResponse{Output: outputs[rapid.IntRange(0, len(outputs)-1).Draw(t, "kind")]})
			require.NoError(t, err)
			wire = slices.Concat(wire, encoded.Materialize())
			encoded.Free()
		}
		if rapid.Bool().Draw(t, "damaged") {
			wire[rapid.IntRange(0, min(len(wire)-1, 16)).Draw(t, "at")] = rapid.Byte().Draw(t, "damage")
		}

		want, got := &guestv1.ReadOutputResponse{}, &guestv1.ReadOutputResponse{Output: &v1.Output{Cursor: &v1.Cursor{Epoch: 1}}}
		wantErr, err := proto.Unmarshal(wire, want), Unmarshal(wire, got)
		require.Equal(t, wantErr == nil, err == nil, "%v, %v", wantErr, err)
		clear(wire)
		require.True(t, err != nil || proto.Equal(want, got))
		Free(got.GetOutput().GetStdout())
	})
}

func TestDataKeepsTheCapacityOfItsBuffer(t *testing.T) {
	data := make([]byte, 256<<10)
	decode := func(from, into proto.Message) {
		wire, err := proto.Marshal(from)
		require.NoError(t, err)
		require.NoError(t, Unmarshal(wire, into))
	}
	var file v1.ReadFileResponse
	decode(&v1.ReadFileResponse{Data: data}, &file)
	require.Contains(t, sizes, cap(file.GetData()))
	var process v1.RunProcessResponse
	decode(&v1.RunProcessResponse{Output: &v1.Output{Step: &v1.Output_Stderr{Stderr: data}}}, &process)
	require.Contains(t, sizes, cap(process.GetOutput().GetStderr()))
}
