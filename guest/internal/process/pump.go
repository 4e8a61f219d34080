package process

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// maxLeftOver is the most that a pipe holds, and so the most that a process can
// leave unread when it ends.
const maxLeftOver = 1 << 20

// chunks are borrowed for each read, so a quiet command holds none.
var chunks = sync.Pool{New: func() any { return new([pipeSize]byte) }}

// pump copies file to w until its read deadline says that the main process has
// ended, then what is left in it, and calls drained. What descendants write
// later is thrown away, so that they neither block nor get SIGPIPE.
func pump(file *os.File, w io.Writer, drained func()) {
	var err error
	for err == nil {
		_, err = copyChunk(w, file, true)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = file.SetReadDeadline(time.Time{})
		for left, n := maxLeftOver, 1; left > 0 && n > 0 && err == nil; left -= n {
			n, err = copyChunk(w, file, false)
		}
	}
	drained()
	for err == nil || errors.Is(err, os.ErrDeadlineExceeded) && file.SetReadDeadline(time.Time{}) == nil {
		_, err = copyChunk(io.Discard, file, true)
	}
}

// copyChunk copies one read's worth. Unless it is to wait, that may be nothing.
func copyChunk(w io.Writer, file *os.File, wait bool) (n int, err error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return 0, err
	}
	var chunk *[pipeSize]byte
	interrupted := raw.Read(func(fd uintptr) bool {
		chunk = chunks.Get().(*[pipeSize]byte)
		if n, err = unix.Read(int(fd), chunk[:]); n > 0 {
			return true
		}
		chunks.Put(chunk)
		return !wait || !errors.Is(err, unix.EAGAIN)
	})
	switch {
	case interrupted != nil:
		return 0, interrupted
	case n > 0:
		defer chunks.Put(chunk)
		return w.Write(chunk[:n])
	case errors.Is(err, unix.EAGAIN):
		return 0, nil
	default:
		return 0, io.EOF // which a terminal reports as EIO
	}
}
