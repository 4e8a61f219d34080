package stream

import (
	"cmp"
	"context"
	"io"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/awake"
)

// maxChunk keeps messages small compared with the flow-control windows.
const maxChunk = 256 << 10

// Reader is one caller's position in an output.
type Reader struct {
	output *Output
	at     Offsets
	// confirmed is the position at which the reader attached. Its caller has everything before
	// that.
	confirmed Offsets
	turn      Pipe // the pipe to try first, so that neither starves
	buffer    []byte

	// last is where the reader's output ends. It is nil while the reader waits for more.
	last *Offsets

	finished bool // it has read to the end
	// reserved marks a position that is kept for a disconnected caller.
	reserved bool
	grace    *awake.Timer
	// overlapping marks a caller that reconnected before its previous call was seen to end.
	overlapping bool
}

// Chunk is either data from one pipe, or a gap.
type Chunk struct {
	Pipe Pipe
	// Data is valid until the next call of Reader.Next.
	Data []byte
	// Gap is how many bytes of each pipe were lost.
	Gap Offsets
	// Next is the position after this chunk.
	Next Offsets
}

// Attach returns a reader at the given position. It replaces a reserved reader, if there is one.
func (o *Output) Attach(at Offsets) (*Reader, error) {
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	for pipe, offset := range at {
		if end := o.pipes[pipe].end; offset > end {
			return nil, status.Errorf(codes.OutOfRange, "offset %d is past the %d bytes written so far: read from an earlier one", offset, end)
		}
	}
	r := &Reader{output: o, at: at, confirmed: at}
	if i := slices.IndexFunc(o.readers, func(old *Reader) bool { return old.reserved }); i >= 0 {
		o.readers[i].remove()
	} else {
		r.overlapping = at != Offsets{} || o.lossless
	}
	o.readers = append(o.readers, r)
	return r, nil
}

// Next waits for the next chunk. After the last one, it returns the error given to End.
func (r *Reader) Next(ctx context.Context) (Chunk, error) {
	o := r.output
	defer context.AfterFunc(ctx, func() {
		o.pool.mu.Lock()
		defer o.pool.mu.Unlock()
		o.changed.Broadcast()
	})()
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	for ctx.Err() == nil {
		if o.released && r.last == nil {
			r.last = &Offsets{o.pipes[Stdout].end, o.pipes[Stderr].end}
		}
		if chunk, ok := r.chunk(); ok {
			o.changed.Broadcast()
			return chunk, nil
		}
		if o.end != nil || r.last != nil {
			r.finished = true
			return Chunk{}, cmp.Or(o.end, io.EOF)
		}
		if r.blocksWriter() {
			return Chunk{}, errConfirm
		}
		o.changed.Wait()
	}
	return Chunk{}, status.FromContextError(ctx.Err()).Err()
}

// errConfirm ends a call so that the caller attaches again, and so confirms what it has received.
var errConfirm = status.Error(codes.Unavailable, "the session's output buffers are full: read on from the last offset")

// blocksWriter reports whether the writer is waiting for this reader's caller to confirm bytes.
func (r *Reader) blocksWriter() bool {
	for pipe, at := range r.at {
		if r.output.pipes[pipe].starved && r.confirmed[pipe] < at && slices.Contains(r.output.readers, r) {
			return true
		}
	}
	return false
}

func (r *Reader) chunk() (Chunk, bool) {
	var gap Offsets
	for pipe, at := range r.at {
		r.at[pipe] = max(at, r.output.pipes[pipe].start)
		gap[pipe] = r.at[pipe] - at
	}
	if gap != (Offsets{}) {
		return Chunk{Gap: gap, Next: r.at}, true
	}
	for _, pipe := range []Pipe{r.turn, 1 - r.turn} {
		first, second := r.output.pipes[pipe].from(r.at[pipe])
		size := min(len(first)+len(second), maxChunk)
		if r.last != nil {
			size = min(size, int(r.last[pipe]-min(r.last[pipe], r.at[pipe])))
		}
		if size == 0 {
			continue
		}
		r.buffer = append(r.buffer[:0], first[:min(len(first), size)]...)
		r.buffer = append(r.buffer, second[:size-len(r.buffer)]...)
		r.at[pipe] += uint64(len(r.buffer))
		r.turn = 1 - pipe
		return Chunk{Pipe: pipe, Data: r.buffer, Next: r.at}, true
	}
	return Chunk{}, false
}

// Close detaches the reader. Unless it reached the end, its position is reserved for the grace
// time.
func (r *Reader) Close() {
	o := r.output
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	o.pool.touch(o)
	r.buffer = nil
	later := o.readers[slices.Index(o.readers, r)+1:]
	if i := slices.IndexFunc(later, func(next *Reader) bool { return next.overlapping }); i >= 0 {
		later[i].overlapping = false
		r.remove()
	} else if r.finished {
		r.remove()
		o.pool.keepTail(o)
	} else {
		r.reserve()
	}
}

func (r *Reader) reserve() {
	r.reserved = true
	if pool := r.output.pool; !r.output.lossless {
		r.grace = pool.AfterCallerTimeout(pool.limits.Grace, func() {
			pool.mu.Lock()
			defer pool.mu.Unlock()
			r.remove()
		})
	}
}

func (r *Reader) remove() {
	r.grace.Stop()
	o := r.output
	o.readers = slices.DeleteFunc(o.readers, func(other *Reader) bool { return other == r })
	o.changed.Broadcast()
}
