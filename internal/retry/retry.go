// Package retry repeats failed calls with exponential backoff.
package retry

import (
	"context"
	"errors"
	"time"

	"github.com/cenkalti/backoff/v5"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Backoff is the schedule of delays between attempts.
type Backoff struct {
	// The delay starts at First, and grows by Multiplier up to Max.
	First, Max time.Duration
	Multiplier float64
	// Jitter is the fraction by which each delay is randomly longer or shorter.
	Jitter float64
	// Limit, if set, is how long after the first attempt began the last one may begin.
	Limit time.Duration
}

var errAgain = errors.New("try again")

// Do calls attempt until it returns false or b.Limit is reached. An attempt that makes progress
// can call reset, to start the delays over. Do returns an error only if ctx ends first.
func Do(ctx context.Context, b Backoff, attempt func(reset func()) (again bool)) error {
	delays := &backoff.ExponentialBackOff{InitialInterval: b.First, MaxInterval: b.Max, Multiplier: b.Multiplier, RandomizationFactor: b.Jitter}
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		if attempt(delays.Reset) {
			return struct{}{}, errAgain
		}
		return struct{}{}, nil
	}, backoff.WithBackOff(delays), backoff.WithMaxElapsedTime(b.Limit))
	if errors.Is(err, errAgain) {
		return nil
	}
	return err
}

// WhileUnavailable repeats call while it fails with Unavailable, until limit has passed since its
// first failure or ctx ends. It returns the last attempt's error.
func WhileUnavailable(ctx context.Context, limit time.Duration, call func() error) (err error) {
	var deadline time.Time
	_ = Do(ctx, Backoff{First: time.Millisecond, Max: 250 * time.Millisecond, Multiplier: 2}, func(func()) bool {
		if err = call(); status.Code(err) != codes.Unavailable {
			return false
		}
		if deadline.IsZero() {
			deadline = time.Now().Add(limit)
		}
		return !time.Now().After(deadline)
	})
	return err
}

const (
	// transientLimit is longer than the restart of a plugin or a service.
	transientLimit = 20 * time.Second
	// attemptTimeout ends a call that hangs. A storage pack can be sent in this time at 55 KiB/s.
	attemptTimeout = 5 * time.Minute
)

// Transient repeats a call to a plugin or a service that is unavailable, cancels the call or times
// out. It returns the last attempt's error, or the context's if that ends between attempts.
func Transient(ctx context.Context, call func(context.Context) error) (err error) {
	schedule := Backoff{First: 20 * time.Millisecond, Max: time.Second, Multiplier: 1.5, Jitter: 0.5, Limit: transientLimit}
	ended := Do(ctx, schedule, func(func()) bool {
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		err = call(attempt)
		code := status.Code(err)
		return code == codes.Unavailable || code == codes.Canceled || code == codes.DeadlineExceeded
	})
	if ended != nil {
		return ended
	}
	return err
}
