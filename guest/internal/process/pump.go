package process

import (
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxLeftOver is the most that a pipe holds, and so the most that a process can
	// leave unread when it ends.
	maxLeftOver = 1 << 20
	// lingerTime is how long the end of a command's output waits for descendants that
	// hold it open, such as the tee in `exec > >(tee log)`.
	lingerTime = 500 * time.Millisecond
	// quietTime is how long descendants must write nothing to count as done.
	quietTime = lingerTime / 2
	// lingerStep is the most of lingerTime that a pause of the sandbox can use up.
	lingerStep = 100 * time.Millisecond
	// extraSteps are for descendants that are still starting by then, on a busy machine.
	extraSteps = 10
	// maxFilterTime bounds the further wait for a filter that keeps writing or working.
	maxFilterTime = time.Minute
)

// chunks are borrowed for each read, so a quiet command holds none.
var chunks = sync.Pool{New: func() any { return new([pipeSize]byte) }}

// pump copies one of a command's outputs.
type pump struct {
	from *os.File
	to   io.Writer
	// total counts the bytes of all pumps.
	total *atomic.Uint64
	// busy reports whether a descendant is running, as opposed to waiting.
	busy func() bool
	// filtering reports whether a descendant is still passing the command's own output on.
	filtering func() bool
	// cutShort is set if descendants were still writing when their time was up.
	cutShort *atomic.Bool
}

// run copies until no process has the file open. A read deadline tells it that the
// main process has ended. It calls drained once it has copied all that that process
// wrote, and lingered once descendants have had their time too.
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
		quiet, err := p.lingerOnce()
		if err != nil {
			return err
		}
		if time.Since(began) > maxFilterTime || !p.filtering() || quiet >= lingerTime && !p.busy() {
			p.cutShort.CompareAndSwap(false, quiet < quietTime)
			return nil
		}
	}
}

// lingerOnce copies for lingerTime, and says for how much of that nothing has come at the
// end. Time spent waiting for a slow reader does not count, so once lingerTime has passed
// on the clock, a limit in bytes stops a descendant that writes without end.
func (p pump) lingerOnce() (quiet time.Duration, _ error) {
	left, extra, began, written := maxLeftOver, extraSteps, time.Now(), false
	for patience := lingerTime; patience > 0 && left > 0; {
		if err := p.from.SetReadDeadline(time.Now().Add(min(patience, lingerStep))); err != nil {
			return 0, err
		}
		n, waited, err := p.copyChunk(true)
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return 0, err
		}
		if patience, quiet = patience-min(waited, lingerStep), quiet+min(waited, lingerStep); time.Since(began) > lingerTime {
			left -= n
		}
		if n > 0 {
			if !written {
				// Only what follows shows whether a late first write was also the last.
				patience = max(patience, quietTime)
			}
			written, extra, quiet = true, 0, 0
		} else if patience <= 0 && extra > 0 && p.busy() {
			patience, extra = lingerStep, extra-1
		}
	}
	return quiet, nil
}

// copyChunk copies one read's worth, and says how long the read took. Unless it is to
// wait, that may be nothing.
func (p pump) copyChunk(wait bool) (n int, waited time.Duration, err error) {
	raw, err := p.from.SyscallConn()
	if err != nil {
		return 0, 0, err
	}
	var chunk *[pipeSize]byte
	began := time.Now()
	interrupted := raw.Read(func(fd uintptr) bool {
		chunk = chunks.Get().(*[pipeSize]byte)
		if n, err = unix.Read(int(fd), chunk[:]); n > 0 {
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
		// If the command has been forgotten, reading on spares the writer a SIGPIPE.
		_, _ = p.to.Write(chunk[:n])
		return n, waited, nil
	case errors.Is(err, unix.EAGAIN):
		return 0, waited, nil
	default:
		return 0, waited, io.EOF // which a terminal reports as EIO
	}
}
