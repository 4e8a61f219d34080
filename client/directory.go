package client

import (
	"bufio"
	"cmp"
	"context"
	"io"

	"github.com/coppice/coppice/internal/archive"
)

const packBuffer = 128 << 10

// UploadDirectory copies the contents of the local directory dir into the session's
// directory path, which is created if necessary. Progress counts an archive's bytes.
func (c *Client) UploadDirectory(ctx context.Context, session, path, dir string, options TransferOptions) error {
	options.Archive = true
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		// Each write to a pipe waits for its reader, and tar makes several for a file.
		buffered := bufio.NewWriterSize(w, packBuffer)
		err := archive.Pack(buffered, dir)
		w.CloseWithError(cmp.Or(err, buffered.Flush()))
	}()
	return c.Upload(ctx, session, path, r, options)
}

// DownloadDirectory copies the contents of the session's directory path into the
// local directory dir. Nothing can land outside dir. After an error, some of the
// files may have arrived.
func (c *Client) DownloadDirectory(ctx context.Context, session, path, dir string, options TransferOptions) error {
	options.Archive = true
	r, w := io.Pipe()
	unpacked := make(chan error)
	go func() {
		err := archive.Unpack(r, dir)
		if err == nil {
			_, err = io.Copy(io.Discard, r) // an archive may end in padding
		}
		r.CloseWithError(err)
		unpacked <- err
	}()
	err := c.Download(ctx, session, path, w, options)
	w.CloseWithError(err)
	if unpackErr := <-unpacked; err == nil {
		return unpackErr
	}
	return err
}
