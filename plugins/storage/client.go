package storage

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"

	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// Client is a client of a storage plugin, with helpers that read and write whole objects.
type Client struct {
	storagev1.StorageServiceClient
}

// NewClient returns a client of the plugin behind conn.
func NewClient(conn grpc.ClientConnInterface) Client {
	return Client{storagev1.NewStorageServiceClient(conn)}
}

// Write stores data under the header's key and condition, and returns the new version.
func (c Client) Write(ctx context.Context, header *storagev1.PutHeader, data []byte) (string, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.Put(ctx)
	if err != nil {
		return "", err
	}
	err = stream.Send(&storagev1.PutRequest{Header: header})
	for piece := range slices.Chunk(data, PieceSize) {
		if err != nil {
			break
		}
		err = stream.Send(&storagev1.PutRequest{Data: piece})
	}
	// io.EOF means that the plugin has answered early. CloseAndRecv returns its reason.
	if err != nil && !errors.Is(err, io.EOF) {
		return "", err
	}
	response, err := stream.CloseAndRecv()
	return response.GetVersion(), err
}

// Read gets a range, and appends it to buffer.
func (c Client) Read(ctx context.Context, request *storagev1.GetRequest, buffer []byte) ([]byte, *storagev1.Object, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	into, before := &appendCodec{CodecV2: encoding.GetCodecV2(proto.Name), buffer: buffer}, len(buffer)
	stream, err := c.Get(ctx, request, grpc.ForceCodecV2(into))
	if err != nil {
		return nil, nil, err
	}
	var object *storagev1.Object
	for {
		piece, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, nil, err
		}
		if object == nil {
			object = piece.GetObject()
		}
		into.buffer = append(into.buffer, piece.GetData()...)
	}
	received := uint64(len(into.buffer) - before)
	if want := RangeLength(request, object.GetSize()); object == nil || received != want {
		return nil, nil, status.Errorf(codes.Unavailable, "storage sent %d of %d bytes of %s", received, want, request.GetKey())
	}
	return into.buffer, object, nil
}

// appendCodec decodes a GetResponse that has only data straight into a buffer. Protobuf would
// allocate for the data, and copy it twice more.
type appendCodec struct {
	encoding.CodecV2
	buffer []byte
}

func (a *appendCodec) Unmarshal(message mem.BufferSlice, v any) error {
	const dataTag = 2<<3 | byte(protowire.BytesType)
	r := message.Reader()
	defer r.Close()
	tag, _ := r.ReadByte()
	size, err := binary.ReadUvarint(r)
	if tag != dataTag || err != nil || size != uint64(r.Remaining()) {
		return a.CodecV2.Unmarshal(message, v)
	}
	end := len(a.buffer)
	a.buffer = slices.Grow(a.buffer, int(size))[:end+int(size)]
	_, err = io.ReadFull(r, a.buffer[end:])
	return err
}

// RangeLength returns how many bytes a request reads from an object of the given size.
func RangeLength(request *storagev1.GetRequest, size uint64) uint64 {
	rest := size - min(request.GetOffset(), size)
	if request.GetLength() == 0 {
		return rest
	}
	return min(request.GetLength(), rest)
}
