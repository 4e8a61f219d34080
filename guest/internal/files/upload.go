package files

import (
	"errors"
	"io"
	"io/fs"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/transfer"
	"github.com/coppice/coppice/guest/internal/writeback"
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
				temps := newTempFiles(p.user)
				defer temps.close()
				if request.GetArchive() {
					return temps.unpack(r, p.path, request.GetExact())
				}
				return temps.write(p.path, r, metadata{request.Mode, request.GetAttributes()})
			})
			writeback.Sync()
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

func (t *tempFiles) unpack(r io.Reader, dir string, exact bool) (err error) {
	if exact {
		err = archive.UnpackExact(r, dir)
	} else {
		err = archive.UnpackOver(r, dir, t.overwriteEntry)
	}
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, r) // tar pads its end
	return err
}

// overwriteEntry writes over a file that an archive also has. The user's own read-only file, as in
// a git repository, is replaced.
func (t *tempFiles) overwriteEntry(name string, old fs.FileInfo, content io.Reader) error {
	err := unix.Faccessat2(unix.AT_FDCWD, name, unix.W_OK, unix.AT_EACCESS)
	if stat := old.Sys().(*syscall.Stat_t); err == nil {
		err = t.overwrite(name, old, content, metadata{})
	} else if stat.Uid == t.user.UID {
		err = t.create(name, content, metadata{mode: new(stat.Mode & 0o777)})
	}
	return withoutPath(err)
}
