package stream

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Observe returns a reader that never blocks the writer, and gets a gap if it falls behind. It is
// not registered with the output, so it must not be closed.
func (o *Output) Observe(at Offsets) (*Reader, error) {
	if end := o.Written(); at[Stdout] > end[Stdout] || at[Stderr] > end[Stderr] {
		return nil, status.Error(codes.OutOfRange, "the offset is past what has been written so far: read from an earlier one")
	}
	return &Reader{output: o, at: at}, nil
}
