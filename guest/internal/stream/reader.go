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

// maxStep keeps messages small against the flow-control windows.
const maxStep = 256 << 10

// Reader is one caller's place in an output.
type Reader struct {
	output *Output
	at     Offsets
	// confirmed is where it attached, so its caller has everything before that.
	confirmed Offsets
	turn      Lane // the lane to try first, so that neither starves
	buffer    []byte

	// last is where the reader's output ends. It is nil while the reader waits for more.
	last *Offsets

	finished bool // it was given the end
	// awaited marks a place that is held for a caller who was cut off.
	awaited bool
	grace   *awake.Timer
	// early marks a caller who came back before its old call was seen to end.
	early bool
}

// Step is bytes of one lane, or else a gap.
type Step struct {
	Lane Lane
	// Data is valid until the next step.
	Data []byte
	// Gap is how many bytes of each lane were lost.
	Gap Offsets
	// Next is where to attach for what follows.
	Next Offsets
}

// Attach returns a reader, which takes over from one that was cut off.
func (o *Output) Attach(at Offsets) (*Reader, error) {
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	for lane, offset := range at {
		if end := o.lanes[lane].end; offset > end {
			return nil, status.Errorf(codes.OutOfRange, "offset %d is past the %d bytes written so far: read from an earlier one", offset, end)
		}
	}
	r := &Reader{output: o, at: at, confirmed: at}
	if i := slices.IndexFunc(o.readers, func(old *Reader) bool { return old.awaited }); i >= 0 {
		o.readers[i].remove()
	} else {
		r.early = at != Offsets{} || o.patient
	}
	o.readers = append(o.readers, r)
	return r, nil
}

// Next waits for the next step. After the last, it returns what End was given.
func (r *Reader) Next(ctx context.Context) (Step, error) {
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
			r.last = &Offsets{o.lanes[Stdout].end, o.lanes[Stderr].end}
		}
		if step, ok := r.step(); ok {
			o.changed.Broadcast()
			return step, nil
		}
		if o.end != nil || r.last != nil {
			r.finished = true
			return Step{}, cmp.Or(o.end, io.EOF)
		}
		if r.holdsUpWriter() {
			return Step{}, errConfirm
		}
		o.changed.Wait()
	}
	return Step{}, status.FromContextError(ctx.Err()).Err()
}

// errConfirm ends a call so that its caller attaches again, which confirms what it has received.
var errConfirm = status.Error(codes.Unavailable, "the session's output buffers are full: read on from the last offset")

// holdsUpWriter reports whether the writer waits for this reader's caller to confirm bytes.
func (r *Reader) holdsUpWriter() bool {
	for lane, at := range r.at {
		if r.output.lanes[lane].starved && r.confirmed[lane] < at && slices.Contains(r.output.readers, r) {
			return true
		}
	}
	return false
}

func (r *Reader) step() (Step, bool) {
	var gap Offsets
	for lane, at := range r.at {
		r.at[lane] = max(at, r.output.lanes[lane].start)
		gap[lane] = r.at[lane] - at
	}
	if gap != (Offsets{}) {
		return Step{Gap: gap, Next: r.at}, true
	}
	for _, lane := range []Lane{r.turn, 1 - r.turn} {
		first, second := r.output.lanes[lane].from(r.at[lane])
		size := min(len(first)+len(second), maxStep)
		if r.last != nil {
			size = min(size, int(r.last[lane]-min(r.last[lane], r.at[lane])))
		}
		if size == 0 {
			continue
		}
		r.buffer = append(r.buffer[:0], first[:min(len(first), size)]...)
		r.buffer = append(r.buffer, second[:size-len(r.buffer)]...)
		r.at[lane] += uint64(len(r.buffer))
		r.turn = 1 - lane
		return Step{Lane: lane, Data: r.buffer, Next: r.at}, true
	}
	return Step{}, false
}

// Close detaches the reader. Unless it reached the end, its place is held for
// the grace time.
func (r *Reader) Close() {
	o := r.output
	o.pool.mu.Lock()
	defer o.pool.mu.Unlock()
	o.pool.touch(o)
	r.buffer = nil
	later := o.readers[slices.Index(o.readers, r)+1:]
	if i := slices.IndexFunc(later, func(next *Reader) bool { return next.early }); i >= 0 {
		later[i].early = false
		r.remove()
	} else if r.finished {
		r.remove()
		o.pool.keepTail(o)
	} else {
		r.await()
	}
}

func (r *Reader) await() {
	r.awaited = true
	if pool := r.output.pool; !r.output.patient {
		r.grace = pool.AfterAbsence(pool.limits.Grace, func() {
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
