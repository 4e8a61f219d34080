package envd

import (
	"bytes"
	"context"
	"io"
	"path"
	"strings"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/filebatch"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// smallFile is the size below which a file is held back, to share a call with others.
const smallFile = 256 << 10

// fileWriter writes the files of one request in order, the small ones in batches.
type fileWriter struct {
	*Server
	ctx     context.Context
	options client.TransferOptions
	// written has the absolute path of each file that has been written.
	written []string

	buffer     bytes.Buffer
	batch      []*coppicev1.FileContent
	batchBytes int
	// singly is set once a batch has been cut short, as later ones are likely to be.
	singly bool
}

func (w *fileWriter) add(name string, content io.Reader) error {
	if name == "" || strings.HasSuffix(name, "/") {
		return status.Errorf(codes.InvalidArgument, "%q is a directory, or no path at all: name a file", name)
	}
	name = callOf(w.ctx).resolve(name)
	w.buffer.Reset()
	if _, err := w.buffer.ReadFrom(io.LimitReader(content, smallFile)); err != nil {
		return err
	}
	file := &coppicev1.FileContent{Path: name, Data: bytes.Clone(w.buffer.Bytes())}
	alone := w.singly || w.buffer.Len() == smallFile || !utf8.ValidString(name)
	if alone || len(w.batch) == filebatch.MaxFiles || w.batchBytes+filebatch.Size(file) > filebatch.MaxBytes {
		if err := w.flush(); err != nil {
			return err
		}
	}
	if alone {
		return w.writeOne(name, io.MultiReader(&w.buffer, content))
	}
	w.batch, w.batchBytes = append(w.batch, file), w.batchBytes+filebatch.Size(file)
	return nil
}

// flush writes the files that are held back.
func (w *fileWriter) flush() error {
	batch := w.batch
	if w.batch, w.batchBytes = nil, 0; len(batch) == 0 {
		return nil
	}
	response, err := w.api.Files.WriteFiles(w.ctx, &coppicev1.WriteFilesRequest{
		Session: callOf(w.ctx).GetId(), User: w.options.User, Privileged: w.options.Privileged, Attributes: w.options.Attributes, Files: batch,
	})
	if err != nil {
		return err
	}
	w.written = append(w.written, response.GetPaths()...)
	for _, file := range batch[len(response.GetPaths()):] {
		w.singly = true
		if err := w.writeOne(file.GetPath(), bytes.NewReader(file.GetData())); err != nil {
			return err
		}
	}
	return nil
}

func (w *fileWriter) writeOne(name string, content io.Reader) error {
	c := callOf(w.ctx)
	if err := w.api.Upload(w.ctx, c.GetId(), name, content, w.options); err != nil {
		return err
	}
	if !path.IsAbs(name) {
		file, err := w.statFile(w.ctx, c, name, false)
		if name = file.GetPath(); err != nil {
			return err
		}
	}
	w.written = append(w.written, path.Clean(name))
	return nil
}
