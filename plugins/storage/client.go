package storage

import (
	"context"
	"errors"
	"io"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// Client calls a plugin, and adds whole-object forms of its streams.
type Client struct {
	storagev1.StorageServiceClient
}

// NewClient returns a client of the plugin behind conn.
func NewClient(conn grpc.ClientConnInterface) Client {
	return Client{storagev1.NewStorageServiceClient(conn)}
}

// Write puts data as the header says, and returns the new version.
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
	// At io.EOF the plugin has answered early, and its answer says why.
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
	stream, err := c.Get(ctx, request)
	if err != nil {
		return nil, nil, err
	}
	var object *storagev1.Object
	var received uint64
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
		buffer = append(buffer, piece.GetData()...)
		received += uint64(len(piece.GetData()))
	}
	if want := RangeLength(request, object.GetSize()); object == nil || received != want {
		return nil, nil, status.Errorf(codes.Unavailable, "storage sent %d of %d bytes of %s", received, want, request.GetKey())
	}
	return buffer, object, nil
}

// RangeLength is how many bytes a request gets of an object of that size.
func RangeLength(request *storagev1.GetRequest, size uint64) uint64 {
	rest := size - min(request.GetOffset(), size)
	if request.GetLength() == 0 {
		return rest
	}
	return min(request.GetLength(), rest)
}
