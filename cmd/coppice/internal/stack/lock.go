package stack

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/gofrs/flock"
)

// pollTime is how often a wait looks again.
const pollTime = 25 * time.Millisecond

// takeTurn keeps ups and downs of one stack apart.
func (s *stack) takeTurn(ctx context.Context) (release func(), err error) {
	if err := os.MkdirAll(s.data("run"), 0o755); err != nil {
		return nil, err
	}
	lock := flock.New(s.data("run", "command.lock"))
	locked, err := lock.TryLock()
	if err == nil && !locked {
		s.say("Waiting for another `coppice up` or `coppice down` in %s", s.dataDir)
		_, err = lock.TryLockContext(ctx, pollTime)
	}
	if err != nil {
		return nil, fmt.Errorf("lock %s: %w", s.dataDir, err)
	}
	return func() { _ = lock.Close() }, nil
}

// The supervisor holds both of these locks. The first guards the data under any
// name, and the second lets `down` find it after the data has been moved or removed.
func (s *stack) dataLock() string    { return s.data("run", "supervisor.lock") }
func (s *stack) runtimeLock() string { return s.runtime("supervisor.lock") }

// running reports whether the supervisor lives. Unlike a pid file, a lock cannot
// be stale.
func (s *stack) running() bool { return held(s.runtimeLock()) }

func held(path string) bool {
	lock := flock.New(path, flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	free, err := lock.TryRLock()
	return err == nil && !free
}

// sleep waits before the next look, unless ctx ends.
func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(duration):
		return nil
	}
}
