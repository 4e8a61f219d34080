package rows

import (
	"time"

	"github.com/coppice/coppice/bench/rig"
)

// Short lists the rows of `coppice doctor --self-test`. They have no baselines, so they need nothing
// but the stack, and they do not wait for the host to be idle.
var Short = []Row{
	{Name: "create", setup: creates(1, nil)},
	{Name: "command", setup: inSession(execTrue)},
	{Name: "fork", setup: inSession(forks(1, 1))},
	{Name: "full-snapshot", setup: inUsedSession(snapshotAndRun)},
	{Name: "suspend", setup: inUsedSession((*rig.Bench).Suspend)},
	{Name: "restore", setup: inUsedSession(restoreAfterSuspend)},
}

func snapshotAndRun(b *rig.Bench, id string) (time.Duration, error) {
	return rig.Timed(func() error {
		_, err := b.FullSnapshot(id)
		return err
	}, func() error { return b.Exec(id, "true") })
}

func restoreAfterSuspend(b *rig.Bench, id string) (time.Duration, error) {
	if _, err := b.Suspend(id); err != nil {
		return 0, err
	}
	return restoreAndRun(b, id)
}
