package stream

import (
	"context"
	"io"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/payload"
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
	// written is closed and replaced after each write.
	written chan struct{}
}

type appendCall struct {
	input *Input
	id    string
}

// NewInput returns an input. The sink's errors are returned to callers unchanged.
func (p *Pool) NewInput(sink io.WriteCloser) *Input {
	return &Input{pool: p, sink: sink, lock: make(chan struct{}, 1), written: make(chan struct{})}
}

// Offset returns how many bytes the sink has accepted.
func (in *Input) Offset() uint64 { return in.offset.Load() }

// Write waits until the sink has accepted a request's data, and returns the new offset. A write
// that has begun continues after ctx ends, so a retry finds it either complete or not begun. Write
// takes over the data, and frees it.
func (in *Input) Write(ctx context.Context, request *guestv1.WriteInputRequest) (uint64, error) {
	size, pending, limit := int64(len(request.GetData())), &in.pool.pendingInput, in.pool.limits.Input
	if request.GetPipelined() {
		pending, limit = &in.pool.pipelinedInput, in.pool.limits.Pipelined
	}
	if pending.Add(size) > int64(limit) {
		pending.Add(-size)
		return 0, status.Errorf(codes.ResourceExhausted, "%d MiB of input is waiting to be read in this session: write again once some has been", limit>>20)
	}
	if err := in.awaitTurn(ctx, request); err != nil {
		pending.Add(-size)
		return 0, status.FromContextError(err).Err()
	}
	var reached uint64
	done := make(chan error, 1)
	go func() {
		err := in.write(request)
		reached = in.Offset()
		payload.Free(request.GetData())
		pending.Add(-size)
		close(in.written)
		in.written = make(chan struct{})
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

// awaitTurn takes the lock. A pipelined write first waits for the bytes that come before it.
func (in *Input) awaitTurn(ctx context.Context, request *guestv1.WriteInputRequest) error {
	for {
		select {
		case in.lock <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
		if !request.GetPipelined() || request.GetOffset() <= in.Offset() || in.closed || in.failed != nil {
			return nil //nolint:nilerr // The write reports the failure.
		}
		written := in.written
		<-in.lock
		select {
		case <-written:
		case <-ctx.Done():
			return ctx.Err()
		}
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
