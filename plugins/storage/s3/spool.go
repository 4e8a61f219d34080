package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/storage"
	storagev1 "github.com/coppice/coppice/proto/coppice/storage/v1"
)

const (
	// Uploads up to smallUpload never wait for memory, so that packs cannot delay a lease. Larger
	// ones share spoolMemory and wait for it. An upload larger than spoolMemory goes to a file.
	smallUpload = 1 << 20
	spoolMemory = 33 << 20
)

// spool is an upload's content, held so that it can be signed and sent again.
type spool struct {
	body    io.ReadSeeker
	digest  string
	release func()
}

func (s *store) receive(first *storagev1.PutRequest, stream storagev1.StorageService_PutServer) (spool, error) {
	into, content, err := s.newSpool(stream.Context(), int64(first.GetHeader().GetSize()))
	if err != nil {
		return content, err
	}
	hash := sha256.New()
	if err := storage.Receive(io.MultiWriter(into, hash), first, stream); err != nil {
		content.release()
		return content, err
	}
	content.digest = hex.EncodeToString(hash.Sum(nil))
	return content, nil
}

func (s *store) newSpool(ctx context.Context, size int64) (io.Writer, spool, error) {
	if size > spoolMemory {
		file, err := os.OpenFile(s.spoolDir, os.O_RDWR|unix.O_TMPFILE, 0o600)
		return file, spool{body: io.NewSectionReader(file, 0, size), release: func() { _ = file.Close() }}, err
	}
	weight := size
	if size <= smallUpload {
		weight = 0
	} else if err := s.memory.Acquire(ctx, weight); err != nil {
		return nil, spool{}, status.FromContextError(err).Err()
	}
	data := make([]byte, size)
	return bytes.NewBuffer(data[:0]), spool{body: bytes.NewReader(data), release: func() { s.memory.Release(weight) }}, nil
}
