package stack

import (
	"context"
	"time"
)

const (
	// PollInterval is the pause between two checks of something that is being waited for.
	PollInterval = 25 * time.Millisecond
	// CallTimeout limits a read-only call to a service.
	CallTimeout = 10 * time.Second
	// OutageTimeout is how long a call is retried, which is enough for a service to restart.
	OutageTimeout = 10 * time.Second
)

// Sleep waits for a duration. If ctx ends first, it returns the cause.
func Sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(duration):
		return nil
	}
}
