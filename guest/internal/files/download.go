package files

import (
	"bufio"
	"io"
	"os"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/stream"
	"github.com/coppice/coppice/guest/internal/transfer"
	"github.com/coppice/coppice/internal/archive"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// OpenDownload opens a transfer of a file, or of a directory as an archive, starting at an offset.
func (ts Transfers) OpenDownload(p Path, request *guestv1.OpenDownloadRequest) error {
	asArchive, exact, offset := request.GetArchive(), request.GetExact(), request.GetOffset()
	return ts.Open(request.GetId(), func(t *transfer.Transfer) error {
		var file *os.File
		if err := p.do("read", func() (err error) {
			if asArchive && exact {
				_, err = os.Stat(p.path)
			} else {
				file, err = openSource(p.path, asArchive, offset)
			}
			return err
		}); err != nil {
			return err
		}
		t.Output = ts.Streams.NewLosslessOutput(offset)
		t.Abort = func() {
			t.Output.Discard(errClosed)
			_ = file.Close()
		}
		go func() {
			defer file.Close()
			w := t.Output.Writer(stream.Stdout)
			read := func() error {
				if asArchive {
					return pack(w, p.path, exact, offset)
				}
				// The wrapper hides File.WriteTo, which would ignore the buffer.
				_, err := io.CopyBuffer(w, struct{ io.Reader }{file}, make([]byte, chunkSize))
				return err
			}
			// Switching to a thread with the user's credentials is slow. Permissions are checked
			// again after open only for the kernel's virtual files, which occupy no blocks.
			if info, err := file.Stat(); err == nil && !asArchive && info.Sys().(*syscall.Stat_t).Blocks > 0 {
				t.Output.End(p.wrap("read", read()))
			} else {
				t.Output.End(p.do("read", read))
			}
		}()
		return nil
	})
}

func openSource(name string, directory bool, offset uint64) (*os.File, error) {
	if directory {
		return os.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	}
	info, err := os.Stat(name)
	if err != nil {
		return nil, err
	}
	if err := requireRegular(name, info); err != nil {
		return nil, err
	}
	// Files in /proc claim to be empty.
	if size := uint64(info.Size()); offset > size && size > 0 {
		return nil, status.Errorf(codes.OutOfRange, "%q has %d bytes, so there is no offset %d", name, size, offset)
	}
	// The flags guard against the file having been replaced by a pipe or a device since the check.
	file, err := os.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil || offset == 0 {
		return file, err
	}
	if _, err := file.Seek(int64(offset), io.SeekStart); err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

func pack(w io.Writer, name string, exact bool, offset uint64) error {
	buffered, write := bufio.NewWriterSize(&skipper{w, offset}, chunkSize), archive.Pack
	if exact {
		write = archive.PackExact
	}
	if err := write(buffered, name); err != nil {
		return err
	}
	return buffered.Flush()
}

// skipper discards the first skip bytes written to it.
type skipper struct {
	w    io.Writer
	skip uint64
}

func (s *skipper) Write(p []byte) (int, error) {
	skipped := min(s.skip, uint64(len(p)))
	s.skip -= skipped
	n, err := s.w.Write(p[skipped:])
	return int(skipped) + n, err
}
