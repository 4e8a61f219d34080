// Package retry repeats calls to a plugin or a service that is away for a moment.
package retry

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// patience outlasts the restart of a plugin or a service.
	patience = 20 * time.Second
	// attemptTimeout ends a call that hangs. It allows a pack 55 KiB a second.
	attemptTimeout = 5 * time.Minute
)

// Do runs call until it succeeds, fails for good, or patience is spent.
func Do(ctx context.Context, call func(context.Context) error) error {
	delays := backoff.NewExponentialBackOff()
	delays.InitialInterval, delays.MaxInterval = 20*time.Millisecond, time.Second
	var final error
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		err := call(attempt)
		switch status.Code(err) {
		case codes.Unavailable, codes.Canceled, codes.DeadlineExceeded:
			return struct{}{}, err
		default:
			final = err
			return struct{}{}, nil
		}
	}, backoff.WithBackOff(delays), backoff.WithMaxElapsedTime(patience))
	if err != nil {
		return err
	}
	return final
}
