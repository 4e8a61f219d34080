package storage

import (
	"errors"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

// BeginPut reads a Put's first message, and checks its header.
func BeginPut(stream storagev1.StorageService_PutServer) (*storagev1.PutRequest, error) {
	first, err := stream.Recv()
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if header := first.GetHeader(); header.GetSize() > MaxObjectSize {
		return nil, status.Errorf(codes.InvalidArgument, "%.100s is over the size limit for an object, 4 GiB", header.GetKey())
	}
	return first, CheckKey(first.GetHeader().GetKey())
}

// Receive copies a Put's data, from its first message on, and checks its length.
func Receive(into io.Writer, first *storagev1.PutRequest, stream storagev1.StorageService_PutServer) error {
	header := first.GetHeader()
	var size uint64
	for piece := first; piece != nil; {
		if size += uint64(len(piece.GetData())); size > header.GetSize() {
			break
		}
		_, err := into.Write(piece.GetData())
		if err != nil {
			return err
		}
		if piece, err = stream.Recv(); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
	}
	if size != header.GetSize() {
		return status.Errorf(codes.InvalidArgument, "%s was announced as %d bytes, but %d were sent", header.GetKey(), header.GetSize(), size)
	}
	return nil
}
