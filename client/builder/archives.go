package builder

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/coppice/coppice/client"
)

// pipe connects write to read, and returns read's error. If write fails first, read sees that error.
func pipe(write func(io.Writer) error, read func(io.Reader) error) error {
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = w.CloseWithError(write(w))
	}()
	err := read(r)
	_ = r.Close()
	<-done
	return err
}

// writeArchive ends the archive only if write succeeds, so that a part is not taken for the whole.
func writeArchive(w io.Writer, write func(*tar.Writer) error) error {
	archive := tar.NewWriter(w)
	if err := write(archive); err != nil {
		return err
	}
	return archive.Close()
}

// readArchive calls use with each entry.
func readArchive(entries *tar.Reader, use func(*tar.Header, io.Reader) error) error {
	for {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := use(header, entries); err != nil {
			return err
		}
	}
}

// eachEntry calls use with each entry that a source packs.
func eachEntry(ctx context.Context, from Source, name string, filter Filter, use func(*tar.Header, io.Reader) error) error {
	return pipe(func(w io.Writer) error { return from.Pack(ctx, w, name, filter) }, func(r io.Reader) error { return readArchive(tar.NewReader(r), use) })
}

// addEntry writes an entry under a relative name.
func addEntry(w *tar.Writer, header *tar.Header, content io.Reader) error {
	header.Format, header.Name = tar.FormatPAX, "./"+strings.TrimLeft(header.Name, "/")
	if err := w.WriteHeader(header); err != nil {
		return err
	}
	_, err := io.Copy(w, content)
	return err
}

// unpack extracts the archive that write produces into a directory of the stage.
func (s *Stage) unpack(ctx context.Context, dir string, write func(*tar.Writer) error) error {
	return pipe(func(w io.Writer) error { return writeArchive(w, write) }, func(r io.Reader) error {
		return s.b.Client.Upload(ctx, s.session, dir, r, client.TransferOptions{User: root, Archive: true, Exact: true})
	})
}
