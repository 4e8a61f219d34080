package trials

import (
	"errors"
	"fmt"
	"time"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/bench/rig"
	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	buildTime = 5 * time.Minute
	// build compiles Go's standard library from nothing.
	build = "rm -rf .cache/go-build && GOTOOLCHAIN=local CGO_ENABLED=0 go/bin/go build std"
)

// buildWithTicks repeats a build for buildTime without ticks, and as often again with
// the default ones.
func buildWithTicks(b *rig.Bench) (report.Comparison, error) {
	plain, err := b.WithGo(withoutTicks, "")
	if err != nil {
		return report.Comparison{}, err
	}
	ticked, err := b.WithGo(nil, "")
	if err != nil {
		return report.Comparison{}, err
	}
	// The sessions take turns, since a machine's speed drifts by more than ticks cost.
	var with, without time.Duration
	builds, began := 0, time.Now()
	for ; without < buildTime; builds++ {
		tookWithout, plainErr := b.ThenPause(plain, build)
		tookWith, tickedErr := b.ThenPause(ticked, build)
		if err := errors.Join(plainErr, tickedErr); err != nil {
			return report.Comparison{}, err
		}
		with, without = with+tookWith, without+tookWithout
	}
	history, err := client.Collect(b.ListSnapshots(b.Ctx, &v1.ListSnapshotsRequest{Session: ticked}))
	ticks := map[v1.SnapshotKind]int{}
	for _, one := range history {
		if one.GetCause() == v1.SnapshotCause_SNAPSHOT_CAUSE_SCHEDULE && one.GetCreateTime().AsTime().After(began) {
			ticks[one.GetKind()]++
		}
	}
	c := report.Compare("s", with.Seconds(), "without ticks", without.Seconds())
	c.Note = fmt.Sprintf("%d builds, %d disk ticks and %d full ones", builds, ticks[v1.SnapshotKind_SNAPSHOT_KIND_DISK], ticks[v1.SnapshotKind_SNAPSHOT_KIND_FULL])
	return c, err
}
