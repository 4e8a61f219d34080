package stream

import (
	"container/list"
	"io"
	"sync"
)

// Pipe selects one of an output's two byte sequences.
type Pipe int

// The pipes. A transfer uses only Stdout.
const (
	Stdout Pipe = iota
	Stderr
)

// Offsets is a position in each pipe.
type Offsets [2]uint64

// Output buffers the newest bytes written. While it has readers, the writer waits for the slowest
// one. Without readers, the writer never waits.
type Output struct {
	pool     *Pool
	changed  sync.Cond
	element  *list.Element // in pool.outputs
	pipes    [2]ring
	readers  []*Reader // attached or reserved, oldest first
	lossless bool      // reservations never expire
	end      error     // what readers get after the last byte
	inFlight int       // readers that have just finished, and whose last bytes may not have arrived
	released bool      // readers no longer wait for more
}

// NewOutput returns an empty output.
func (p *Pool) NewOutput() *Output {
	return &Output{pool: p, changed: sync.Cond{L: &p.mu}}
}

// NewLosslessOutput returns an output that starts at offset and never drops unread data. The writer
// waits indefinitely for the reader to attach or reconnect.
func (p *Pool) NewLosslessOutput(offset uint64) *Output {
	o := p.NewOutput()
	o.lossless = true
	o.pipes[Stdout] = ring{start: offset, end: offset}
	o.readers = []*Reader{{output: o, at: Offsets{Stdout: offset}, confirmed: Offsets{Stdout: offset}, reserved: true}}
	return o
}

// ReserveReader makes the writer wait for a first reader that is about to attach.
func (o *Output) ReserveReader() {
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	r := &Reader{output: o}
	o.readers = append(o.readers, r)
	r.reserve()
}

// Writer returns a writer for one pipe. Writes fail once the output has ended.
func (o *Output) Writer(pipe Pipe) io.Writer { return pipeWriter{o, pipe} }

type pipeWriter struct {
	*Output
	pipe Pipe
}

func (w pipeWriter) Write(p []byte) (int, error) {
	w.pool.mu.Lock()
	defer w.pool.mu.Unlock()
	r := &w.pipes[w.pipe]
	for written := 0; written < len(p); {
		if w.end != nil {
			return written, io.ErrClosedPipe
		}
		w.pool.grow(w.Output, r, len(p)-written)
		n := min(len(p)-written, w.room(w.pipe))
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

// room returns how much can be written to a pipe without dropping data that a reader may need.
func (o *Output) room(pipe Pipe) int {
	r := &o.pipes[pipe]
	behind := uint64(len(r.data)) * 5 / 6
	needed := r.end
	for _, reader := range o.readers {
		kept := reader.at[pipe] - min(reader.at[pipe], behind)
		if len(r.data) < o.pool.limits.Buffer {
			// A small buffer may not cover all the data in flight, so keep everything unconfirmed.
			kept = reader.confirmed[pipe]
		}
		needed = min(needed, max(r.start, kept))
	}
	return len(r.data) - int(r.end-needed)
}

// Written returns the offsets that the writer has reached.
func (o *Output) Written() Offsets {
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	return Offsets{o.pipes[Stdout].end, o.pipes[Stderr].end}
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

// ReleaseReaders makes each current or future reader get io.EOF after the bytes written up to its
// next read. Unlike End, it lets writers continue.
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
