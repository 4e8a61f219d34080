package files

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/transfer"
	"github.com/coppice/coppice/internal/archive"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

const (
	// maxLinks is the longest chain of symbolic links that Linux follows.
	maxLinks = 40
	// uploadPrefix starts the temporary name of a file that is being uploaded.
	uploadPrefix = ".coppice-upload-"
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
				return replace(r, p.path, request)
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

// replace writes r to a temporary file, and renames that to name.
func replace(r io.Reader, name string, request *guestv1.OpenUploadRequest) error {
	name, old, err := finalTarget(name)
	if err != nil {
		return err
	}
	if old != nil {
		if err := requireRegular(name, old); err != nil {
			return err
		}
		// Renaming needs only write access to the directory, but must not replace a read-only file.
		if err := unix.Faccessat2(unix.AT_FDCWD, name, unix.W_OK, unix.AT_EACCESS); err != nil {
			return err
		}
	}
	dir, _ := path.Split(name)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	temp, err := os.CreateTemp(dir, uploadPrefix)
	if err != nil {
		return withoutPath(err)
	}
	if err = setAttributes(temp, request.GetAttributes()); err == nil {
		err = fill(temp, r, old, request.Mode)
	}
	if closeErr := temp.Close(); err == nil {
		err = closeErr
	}
	if err == nil {
		err = syscall.Rename(temp.Name(), name)
	}
	if err != nil {
		_ = os.Remove(temp.Name())
	}
	return withoutPath(err)
}

func fill(file *os.File, r io.Reader, old fs.FileInfo, mode *uint32) error {
	if _, err := io.CopyBuffer(struct{ io.Writer }{file}, r, make([]byte, chunkSize)); err != nil {
		return err
	}
	bits := uint32(0o644)
	if old != nil {
		stat := old.Sys().(*syscall.Stat_t)
		bits = stat.Mode & 0o7777
		if file.Chown(int(stat.Uid), int(stat.Gid)) != nil {
			bits &^= unix.S_ISUID | unix.S_ISGID // They would now grant the uploading user's permissions.
		}
	}
	if mode != nil {
		bits = *mode
	}
	return unix.Fchmod(int(file.Fd()), bits)
}

// finalTarget follows symbolic links to the path that a write would reach. It also returns the
// file's information, or nil if there is no file.
func finalTarget(name string) (string, fs.FileInfo, error) {
	for range maxLinks {
		info, err := os.Lstat(name)
		if errors.Is(err, fs.ErrNotExist) {
			return name, nil, nil
		}
		if err != nil || info.Mode().Type() != fs.ModeSymlink {
			return name, info, err
		}
		target, err := os.Readlink(name)
		if err != nil {
			return "", nil, err
		}
		if !path.IsAbs(target) {
			dir, _ := path.Split(name)
			target = dir + target // Not cleaned, since only the kernel can resolve ".." after a link.
		}
		name = target
	}
	return "", nil, syscall.ELOOP
}

// withoutPath keeps the temporary file's name out of an error.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
