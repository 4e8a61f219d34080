package stack

import (
	"context"
	"fmt"
	"os"

	"github.com/gofrs/flock"
)

// CommandLock is the file that Lock locks.
func (s *Stack) CommandLock() string { return s.DataPath("run", "command.lock") }

// Lock waits until no other command is changing the stack, and keeps others out until release is
// called.
func (s *Stack) Lock(ctx context.Context) (release func(), err error) {
	if err := os.MkdirAll(s.DataPath("run"), 0o755); err != nil {
		return nil, err
	}
	lock := flock.New(s.CommandLock())
	locked, err := lock.TryLock()
	if err == nil && !locked {
		s.Logf("Waiting for another `coppice up` or `coppice down` in %s", s.DataDir)
		_, err = lock.TryLockContext(ctx, PollInterval)
	}
	if err != nil {
		return nil, fmt.Errorf("lock %s: %w", s.DataDir, err)
	}
	return func() { _ = lock.Close() }, nil
}

// DataLock is held by the supervisor. It protects the data even if the directory is reached by
// another path.
func (s *Stack) DataLock() string { return s.DataPath("run", "supervisor.lock") }

// RuntimeLock is also held by the supervisor, and contains its pid. It lets `down` find the
// supervisor after the data directory has been moved or removed.
func (s *Stack) RuntimeLock() string { return s.RuntimePath("supervisor.lock") }

// Running reports whether the supervisor is alive. It tests a lock, which unlike a pid file
// cannot be stale.
func (s *Stack) Running() bool { return IsLocked(s.RuntimeLock()) }

// CheckNotAliased fails if the stack is running, but was started under another path.
func (s *Stack) CheckNotAliased() error {
	if !Exists(s.RuntimeDir) && IsLocked(s.DataLock()) {
		return fmt.Errorf("the stack in %s was started under another path: pass that one as --data-dir", s.DataDir)
	}
	return nil
}

// IsLocked reports whether some process holds an exclusive lock on a file.
func IsLocked(path string) bool {
	lock := flock.New(path, flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	free, err := lock.TryRLock()
	return err == nil && !free
}
