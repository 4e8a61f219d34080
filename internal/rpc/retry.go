package rpc

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Retry repeats call while it answers Unavailable, for as long as patience, and
// returns its last answer.
func Retry(ctx context.Context, patience time.Duration, call func() error) error {
	var giveUp time.Time
	for delay := time.Millisecond; ; delay = min(2*delay, 250*time.Millisecond) {
		err := call()
		if status.Code(err) != codes.Unavailable {
			return err
		}
		if giveUp.IsZero() {
			giveUp = time.Now().Add(patience)
		}
		if time.Now().After(giveUp) || Sleep(ctx, delay) != nil {
			return err
		}
	}
}

// Sleep waits for d, or returns the status of a context that ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

// Portion limits one part of a call to most, or to a third of the call's remaining time
// if that is less, so that the call can still be answered if the part hangs.
func Portion(ctx context.Context, most time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		most = min(most, time.Until(deadline)/3)
	}
	return context.WithTimeout(ctx, most)
}

// Wrap puts what was being done before err's message, and keeps its code and details.
func Wrap(err error, doing string) error {
	if err == nil {
		return nil
	}
	s := status.Convert(err).Proto()
	s.Message = doing + ": " + s.GetMessage()
	return status.ErrorProto(s)
}
