package files

import (
	"errors"
	"io"

	"github.com/coppice/coppice/guest/internal/transfer"
	"github.com/coppice/coppice/internal/archive"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// OpenUpload opens a transfer into a file, or of an archive into a directory.
func (ts Transfers) OpenUpload(p Path, request *guestv1.OpenUploadRequest) error {
	return ts.Open(request.GetId(), func(t *transfer.Transfer) error {
		r, w := io.Pipe()
		u := &upload{PipeWriter: w, done: make(chan struct{})}
		go func() {
			defer close(u.done)
			u.result = p.do("write", func() error {
				if request.GetArchive() {
					return unpack(r, p.path, request.GetExact())
				}
				temps := newTempFiles()
				defer temps.close()
				return temps.replace(p.path, request.Mode, request.GetAttributes(), func(file io.Writer) error {
					// The wrapper hides File.ReadFrom, which would ignore the buffer.
					_, err := io.CopyBuffer(struct{ io.Writer }{file}, r, make([]byte, chunkSize))
					return err
				})
			})
			_ = r.CloseWithError(u.result)
			if u.result == nil {
				ts.Finish(t)
			}
		}()
		t.Input = ts.Streams.NewInput(u)
		t.Abort = func() {
			_ = w.CloseWithError(errClosed)
			<-u.done
		}
		// An empty write blocks until the first read, so it returns any error from opening the
		// target.
		_, err := w.Write(nil)
		return err
	})
}

// upload is a pipe to the thread that has the user's credentials.
type upload struct {
	*io.PipeWriter
	done   chan struct{}
	result error
}

func (u *upload) Write(p []byte) (int, error) {
	n, err := u.PipeWriter.Write(p)
	if errors.Is(err, io.ErrClosedPipe) {
		err = errClosed
	}
	return n, err
}

func (u *upload) Close() error {
	_ = u.PipeWriter.Close()
	<-u.done
	return u.result
}

func unpack(r io.Reader, dir string, exact bool) error {
	read := archive.Unpack
	if exact {
		read = archive.UnpackExact
	}
	if err := read(r, dir); err != nil {
		return err
	}
	_, err := io.Copy(io.Discard, r) // tar pads its end
	return err
}
