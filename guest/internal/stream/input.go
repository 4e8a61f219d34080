package stream

import (
	"context"
	"io"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// Input writes each byte to its sink exactly once, however often a write is retried.
type Input struct {
	pool   *Pool
	sink   io.WriteCloser
	offset atomic.Uint64

	lock   chan struct{} // a lock, held while the sink is in use; guards the fields below
	closed bool
	failed error
}

type appendCall struct {
	input *Input
	id    string
}

// NewInput returns an input. The sink's errors are returned to callers unchanged.
func (p *Pool) NewInput(sink io.WriteCloser) *Input {
	return &Input{pool: p, sink: sink, lock: make(chan struct{}, 1)}
}

// Offset returns how many bytes the sink has accepted.
func (in *Input) Offset() uint64 { return in.offset.Load() }

// Write waits until the sink has accepted a request's data, and returns the new offset. A write
// that has begun continues after ctx ends, so a retry finds it either complete or not begun.
func (in *Input) Write(ctx context.Context, request *guestv1.WriteInputRequest) (uint64, error) {
	size, pending := int64(len(request.GetData())), &in.pool.pendingInput
	if limit := in.pool.limits.Input; pending.Add(size) > int64(limit) {
		pending.Add(-size)
		return 0, status.Errorf(codes.ResourceExhausted, "%d MiB of input is waiting to be read in this session: write again once some has been", limit>>20)
	}
	select {
	case in.lock <- struct{}{}:
	case <-ctx.Done():
		pending.Add(-size)
		return 0, status.FromContextError(ctx.Err()).Err()
	}
	var reached uint64
	done := make(chan error, 1)
	go func() {
		err := in.write(request)
		reached = in.Offset()
		pending.Add(-size)
		<-in.lock
		done <- err
	}()
	select {
	case err := <-done:
		return reached, err
	case <-ctx.Done():
		return 0, status.FromContextError(ctx.Err()).Err()
	}
}

func (in *Input) write(request *guestv1.WriteInputRequest) error {
	offset, at, data := in.Offset(), in.offsetOf(request), request.GetData()
	if at > offset && in.failed != nil {
		return in.failed
	}
	if at > offset {
		return status.Errorf(codes.OutOfRange, "the input has reached offset %d, not %d: write from there", offset, at)
	}
	data = data[min(offset-at, uint64(len(data))):]
	if len(data) > 0 && in.failed == nil {
		if in.closed {
			return status.Error(codes.FailedPrecondition, "the input has been closed, and takes no more")
		}
		var n int
		n, in.failed = in.sink.Write(data)
		in.offset.Add(uint64(n))
	}
	if request.GetClose() && !in.closed && in.failed == nil {
		in.closed, in.failed = true, in.sink.Close()
	}
	if len(data) == 0 && !request.GetClose() {
		return nil
	}
	return in.failed
}

// offsetOf returns the offset of a request's data. A retried append gets the same offset as its
// first attempt.
func (in *Input) offsetOf(request *guestv1.WriteInputRequest) uint64 {
	if request.Offset != nil {
		return request.GetOffset()
	}
	if request.GetCallId() == "" {
		return in.Offset()
	}
	in.pool.mu.Lock()
	defer in.pool.mu.Unlock()
	call := appendCall{in, request.GetCallId()}
	at, ok := in.pool.appends.Get(call)
	if !ok {
		at = in.Offset()
		in.pool.appends.Add(call, at)
	}
	return at
}
