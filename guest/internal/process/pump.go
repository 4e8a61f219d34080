package process

import (
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/nonblocking"
)

const (
	// maxLeftOver is a pipe's largest capacity, and so the most output that can be unread when a
	// process exits.
	maxLeftOver = 1 << 20
	// lingerTime is how long the end of a command's output waits for descendants that
	// hold it open, such as the tee in `exec > >(tee log)`.
	lingerTime = 500 * time.Millisecond
	// quietTime is how long descendants must write nothing to count as done.
	quietTime = lingerTime / 2
	// lingerStep is the most that a pause of the sandbox can take off lingerTime.
	lingerStep = 100 * time.Millisecond
	// extraSteps give more time to descendants that are still starting, on a busy machine.
	extraSteps = 10
	// maxFilterTime bounds the further wait for a filter that keeps writing or working.
	maxFilterTime = time.Minute
)

// chunks holds read buffers. They are borrowed for each read, so an idle command holds none.
var chunks = sync.Pool{New: func() any { return new([pipeSize]byte) }}

// pump copies one of a command's outputs.
type pump struct {
	from *os.File
	to   io.Writer
	// total counts the bytes of all pumps.
	total *atomic.Uint64
	// busy reports whether a descendant is running, as opposed to waiting.
	busy func() bool
	// filtering reports whether a descendant is still forwarding the command's own output.
	filtering func() bool
	// cutShort is set if descendants were still writing when their time was up.
	cutShort *atomic.Bool
}

// run copies until no process has the file open. A read deadline signals that the main process has
// exited. run calls drained once it has copied everything that the main process wrote, and lingered
// once it has also waited for descendants.
func (p pump) run(drained, lingered func()) {
	var err error
	for err == nil {
		_, _, err = p.copyChunk(true)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = p.drain()
	}
	if drained(); err == nil {
		err = p.linger()
	}
	lingered()
	for err == nil || errors.Is(err, os.ErrDeadlineExceeded) && p.from.SetReadDeadline(time.Time{}) == nil {
		_, _, err = p.copyChunk(true)
	}
}

// drain copies what the file holds now.
func (p pump) drain() error {
	err := p.from.SetReadDeadline(time.Time{})
	for left, n := maxLeftOver, 1; left > 0 && n > 0 && err == nil; left -= n {
		n, _, err = p.copyChunk(false)
	}
	return err
}

// linger copies what descendants write, until the last closes the file or their time is up.
func (p pump) linger() error {
	for began := time.Now(); ; {
		// A filter that exits just as the wait ends has finished, and the next wait sees that.
		hadFilter := p.filtering()
		quiet, err := p.lingerOnce()
		if err != nil {
			return err
		}
		if time.Since(began) > maxFilterTime || !hadFilter && !p.filtering() || quiet >= lingerTime && !p.busy() {
			p.cutShort.CompareAndSwap(false, quiet < quietTime)
			return nil
		}
	}
}

// lingerOnce copies for lingerTime, and returns how long the output was quiet at the end. Time
// spent waiting for a slow reader does not count. So, once lingerTime has really passed, a byte
// limit stops a descendant that never stops writing.
func (p pump) lingerOnce() (quiet time.Duration, _ error) {
	left, extra, began, written := maxLeftOver, extraSteps, time.Now(), false
	for remaining := lingerTime; remaining > 0 && left > 0; {
		if err := p.from.SetReadDeadline(time.Now().Add(min(remaining, lingerStep))); err != nil {
			return 0, err
		}
		n, waited, err := p.copyChunk(true)
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return 0, err
		}
		if remaining, quiet = remaining-min(waited, lingerStep), quiet+min(waited, lingerStep); time.Since(began) > lingerTime {
			left -= n
		}
		if n > 0 {
			if !written {
				// After a late first write, wait long enough to see whether more follows.
				remaining = max(remaining, quietTime)
			}
			written, extra, quiet = true, 0, 0
		} else if remaining <= 0 && extra > 0 && p.busy() {
			remaining, extra = lingerStep, extra-1
		}
	}
	return quiet, nil
}

// copyChunk does one read, copies the data, and returns how long the read took. If wait is false,
// it may copy nothing.
func (p pump) copyChunk(wait bool) (n int, waited time.Duration, err error) {
	raw, err := p.from.SyscallConn()
	if err != nil {
		return 0, 0, err
	}
	var chunk *[pipeSize]byte
	began := time.Now()
	interrupted := raw.Read(func(fd uintptr) bool {
		chunk = chunks.Get().(*[pipeSize]byte)
		if n, err = nonblocking.Read(fd, chunk[:]); n > 0 {
			return true
		}
		chunks.Put(chunk)
		return !wait || !errors.Is(err, unix.EAGAIN)
	})
	waited = time.Since(began)
	switch {
	case interrupted != nil:
		return 0, waited, interrupted
	case n > 0:
		defer chunks.Put(chunk)
		p.total.Add(uint64(n))
		// If the command's record is gone, keep reading so that the writer gets no SIGPIPE.
		_, _ = p.to.Write(chunk[:n])
		return n, waited, nil
	case errors.Is(err, unix.EAGAIN):
		return 0, waited, nil
	default:
		return 0, waited, io.EOF // A terminal reports the end as EIO.
	}
}
