package stream

import (
	"context"
	"io"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// Input hands each byte to its sink once, however often a write is repeated.
type Input struct {
	pool   *Pool
	sink   io.WriteCloser
	offset atomic.Uint64

	turn   chan struct{} // held while the sink is in use; guards the rest
	closed bool
	failed error
}

type appendCall struct {
	input *Input
	id    string
}

// NewInput returns an input. The sink's errors go to callers as they are.
func (p *Pool) NewInput(sink io.WriteCloser) *Input {
	return &Input{pool: p, sink: sink, turn: make(chan struct{}, 1)}
}

// Offset returns how many bytes the sink has taken.
func (in *Input) Offset() uint64 { return in.offset.Load() }

// Write waits until the sink has taken a request, and returns the offset
// reached. A write that has begun goes on when ctx ends, so that its repeat
// finds it either whole or not begun.
func (in *Input) Write(ctx context.Context, request *guestv1.WriteInputRequest) (uint64, error) {
	size, pending := int64(len(request.GetData())), &in.pool.pendingInput
	if limit := in.pool.limits.Input; pending.Add(size) > int64(limit) {
		pending.Add(-size)
		return 0, status.Errorf(codes.ResourceExhausted, "%d MiB of input is waiting to be read in this session: write again once some has been", limit>>20)
	}
	select {
	case in.turn <- struct{}{}:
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
		<-in.turn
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
	offset, at, data := in.Offset(), in.placeOf(request), request.GetData()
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

// placeOf returns the offset of a request's data. A repeated append has the
// place that it was given the first time.
func (in *Input) placeOf(request *guestv1.WriteInputRequest) uint64 {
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
