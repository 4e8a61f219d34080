package stream

import (
	"container/list"
	"io"
	"sync"
)

// Lane is one of an output's two sequences of bytes.
type Lane int

// The lanes. A transfer uses Stdout alone.
const (
	Stdout Lane = iota
	Stderr
)

// Offsets is a place in each lane.
type Offsets [2]uint64

// Output holds the newest bytes that were written. While it has readers, the
// writer waits for the slowest; without any it never waits.
type Output struct {
	pool     *Pool
	changed  sync.Cond
	element  *list.Element // in pool.outputs
	lanes    [2]ring
	readers  []*Reader // attached or awaited, oldest first
	patient  bool      // readers are awaited without a time limit
	end      error     // what readers get after the last byte
	inFlight int       // readers that have just finished, and whose last bytes may not have arrived
	released bool      // readers no longer wait for more
}

// NewOutput returns an empty output.
func (p *Pool) NewOutput() *Output {
	return &Output{pool: p, changed: sync.Cond{L: &p.mu}}
}

// NewLosslessOutput returns an output that begins at offset, and waits for its
// reader to come, and to come back, for as long as it takes.
func (p *Pool) NewLosslessOutput(offset uint64) *Output {
	o := p.NewOutput()
	o.patient = true
	o.lanes[Stdout] = ring{start: offset, end: offset}
	o.readers = []*Reader{{output: o, at: Offsets{Stdout: offset}, confirmed: Offsets{Stdout: offset}, awaited: true}}
	return o
}

// Await holds the writer for a first reader that is about to attach.
func (o *Output) Await() {
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	r := &Reader{output: o}
	o.readers = append(o.readers, r)
	r.await()
}

// Writer returns the writer of a lane. It fails once the output has ended.
func (o *Output) Writer(lane Lane) io.Writer { return laneWriter{o, lane} }

type laneWriter struct {
	*Output
	lane Lane
}

func (w laneWriter) Write(p []byte) (int, error) {
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	r := &w.lanes[w.lane]
	for written := 0; written < len(p); {
		if w.end != nil {
			return written, io.ErrClosedPipe
		}
		w.pool.grow(w.Output, r, len(p)-written)
		n := min(len(p)-written, w.room(w.lane))
		if n == 0 {
			if !r.starved && len(r.data) < w.pool.limits.Buffer {
				r.starved = true
				w.changed.Broadcast()
			}
			w.changed.Wait()
			continue
		}
		r.write(p[written : written+n])
		written, r.starved = written+n, false
		w.pool.touch(w.Output)
		w.changed.Broadcast()
	}
	return len(p), nil
}

// room is how much a lane can take without dropping what a reader may need.
func (o *Output) room(lane Lane) int {
	r := &o.lanes[lane]
	behind := uint64(len(r.data)) * 5 / 6
	needed := r.end
	for _, reader := range o.readers {
		kept := reader.at[lane] - min(reader.at[lane], behind)
		if len(r.data) < o.pool.limits.Buffer {
			// More may be in flight than a small buffer holds behind its reader.
			kept = reader.confirmed[lane]
		}
		needed = min(needed, max(r.start, kept))
	}
	return len(r.data) - int(r.end-needed)
}

// Written returns the offsets that the writer has reached.
func (o *Output) Written() Offsets {
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	return Offsets{o.lanes[Stdout].end, o.lanes[Stderr].end}
}

// End ends the output. After the last byte, readers get err, or io.EOF for nil.
func (o *Output) End(err error) {
	if err == nil {
		err = io.EOF
	}
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	if o.end == nil {
		o.end = err
	}
	o.changed.Broadcast()
}

// ReleaseReaders gives each reader, present or future, io.EOF after the bytes that have
// been written by its next step. Unlike End, it lets writers go on.
func (o *Output) ReleaseReaders() {
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	o.released = true
	o.changed.Broadcast()
}

// Discard ends the output with err and frees its memory.
func (o *Output) Discard(err error) {
	o.End(err)
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	o.pool.shrink(o, 0)
}
