package trials

import (
	"errors"
	"fmt"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	neighbours = 50
	// dirtyDisk changes the disk before every tick, and starts no process to do so.
	dirtyDisk   = `exec 3<> <(:); while :; do echo $RANDOM >note; read -rt 5 -u 3; done`
	heavyWriter = `while dd if=/dev/zero of=heavy bs=1M count=256 conv=notrunc,fsync status=none; do :; done`
)

// createOnBusyNode compares creates on a busy node with creates on a quiet one.
func createOnBusyNode(b *rig.Bench) ([]report.Comparison, error) {
	quiet, _, err := timeCreates(b)
	if err != nil {
		return nil, err
	}
	var watched string
	for i := 0; i < neighbours && err == nil; i++ {
		if watched, err = b.Subject(0, nil); err == nil {
			_, err = b.Background(watched, dirtyDisk)
		}
	}
	writer, writerErr := b.Subject(units.GiB, nil)
	if err := errors.Join(err, writerErr); err != nil {
		return nil, err
	}
	if _, err := b.Background(writer, heavyWriter); err != nil {
		return nil, err
	}
	began := time.Now()
	busy, pool, err := timeCreates(b)
	if err != nil {
		return nil, err
	}
	ticks, err := client.Collect(b.ListSnapshots(b.Ctx, &v1.ListSnapshotsRequest{Session: watched}))
	if err == nil && len(ticks) == 0 {
		err = errors.New("the neighbours were not snapshotted")
	}
	err = errors.Join(err, b.Exec(writer, "sh", "-c", `test "$(stat -c %s heavy)" = 268435456 && pgrep -f conv=notrun[c]`))
	c := report.Compare("ms", busy.P90, "p90 on a quiet node", quiet.P90).Within(2)
	c.Note = fmt.Sprintf("p50 %.1f against %.1f; %s; a neighbour had %d ticks in %.0f s", busy.P50, quiet.P50, pool, len(ticks), time.Since(began).Seconds())
	return []report.Comparison{c}, err
}

func timeCreates(b *rig.Bench) (report.Figures, report.PoolUse, error) {
	times := make([]time.Duration, b.Samples)
	pool, err := b.CountPoolUse(func() (err error) {
		for i := 0; i < len(times) && err == nil; i++ {
			if err = b.AwaitPool(); err == nil {
				times[i], err = b.CreateAndRun(1, nil)
			}
		}
		return err
	})
	return report.Summarise("", times), pool, err
}
