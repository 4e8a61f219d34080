package rows

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// What a used session holds.
const (
	memoryInUse = 32 * units.MiB
	diskInUse   = 8 * units.MiB
)

// work is a sample in a session.
type work func(b *rig.Bench, id string) (time.Duration, error)

// inSession runs all samples in one idle session.
func inSession(do work) setup {
	return func(b *rig.Bench) (sample, error) {
		id, err := b.Subject(0, nil)
		return func() (time.Duration, error) { return do(b, id) }, err
	}
}

// inUsedSession gives each sample a new session, with incompressible data on disk and in memory.
func inUsedSession(do work) setup {
	script := fmt.Sprintf("head -c %d /dev/urandom >/dev/shm/data && head -c %d /dev/urandom >data", memoryInUse, diskInUse)
	return func(b *rig.Bench) (sample, error) {
		return func() (took time.Duration, err error) {
			id, err := b.Create(&v1.CreateSessionRequest{})
			if err != nil {
				return 0, err
			}
			if err = errors.Join(b.AwaitPool(), b.Exec(id, "sh", "-c", script)); err == nil {
				took, err = do(b, id)
			}
			return took, errors.Join(err, b.Remove(id))
		}, nil
	}
}

// creates makes count sessions at once, and runs a command in each.
func creates(count int, size *v1.Size) setup {
	return func(b *rig.Bench) (sample, error) {
		return func() (time.Duration, error) { return b.CreateAndRun(count, size) }, nil
	}
}

func execTrue(b *rig.Bench, id string) (time.Duration, error) {
	return rig.Timed(func() error { return b.Exec(id, "true") })
}

func execPaused(b *rig.Bench, id string) (time.Duration, error) {
	if _, err := b.Sessions.PauseSession(b.Ctx, &v1.PauseSessionRequest{Session: id}); err != nil {
		return 0, err
	}
	return execTrue(b, id)
}

// forks makes that many calls one after another, each for that many children. A command
// comes before each, so that no earlier snapshot could stand in for the session.
func forks(calls int, ways uint32) work {
	return func(b *rig.Bench, id string) (total time.Duration, _ error) {
		var all []string
		for range calls {
			if err := b.Exec(id, "true"); err != nil {
				return 0, err
			}
			took, err := rig.Timed(func() error {
				response, err := b.Sessions.ForkSession(b.Ctx, &v1.ForkSessionRequest{Session: id, Count: ways})
				children := response.GetSessions()
				for _, child := range children {
					all = append(all, child.GetId())
				}
				return errors.Join(err, rig.Together(len(children), int(ways), func(i int) error { return b.Exec(children[i].GetId(), "true") }))
			})
			if total += took; err != nil {
				return 0, err
			}
		}
		return total, b.Remove(all...)
	}
}

// rollback goes back to a new snapshot each time, for which no warm sandbox can be waiting.
func rollback(b *rig.Bench) (sample, error) {
	id, err := b.Subject(0, nil)
	return func() (time.Duration, error) {
		point, err := b.Snapshots.CreateSnapshot(b.Ctx, &v1.CreateSnapshotRequest{Session: id, Kind: v1.SnapshotKind_SNAPSHOT_KIND_FULL})
		if err := errors.Join(err, b.Exec(id, "true"), b.AwaitQuiet()); err != nil {
			return 0, err
		}
		took, err := rig.Timed(func() error {
			_, err := b.Sessions.RollbackSession(b.Ctx, &v1.RollbackSessionRequest{Session: id, Point: &v1.RollbackSessionRequest_Snapshot{Snapshot: point.GetSnapshot().GetId()}})
			return err
		}, func() error { return b.Exec(id, "true") })
		// Wait for the old sandbox to be destroyed, so that this does not slow the baseline.
		return took, errors.Join(err, awaitOneSandbox(b, id))
	}, err
}

func awaitOneSandbox(b *rig.Bench, id string) error {
	return stack.Eventually(b.Ctx, time.Minute, func() error {
		sandboxes, err := b.SandboxesOf(id)
		if len(sandboxes) != 1 {
			err = errors.Join(err, fmt.Errorf("the session has %d sandboxes", len(sandboxes)))
		}
		return err
	})
}

// restore starts from the node's own copy of the snapshot, or fetches it as another node would.
func restore(fetch bool) work {
	return func(b *rig.Bench, id string) (time.Duration, error) {
		_, err := b.Suspend(id)
		if err == nil && fetch {
			err = os.RemoveAll(b.Volume("snapshots", id))
		}
		if err := errors.Join(err, b.AwaitQuiet()); err != nil {
			return 0, err
		}
		return restoreAndRun(b, id)
	}
}

func restoreAndRun(b *rig.Bench, id string) (time.Duration, error) {
	return rig.Timed(func() error {
		_, err := b.Sessions.RestoreSession(b.Ctx, &v1.RestoreSessionRequest{Session: id})
		return err
	}, func() error { return b.Exec(id, "true") })
}
