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
	running, err := b.Subject(0, withoutTicks)
	if err != nil {
		return nil, err
	}
	quiet, err := timeCreates(b, running)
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
	busy, err := timeCreates(b, running)
	if err != nil {
		return nil, err
	}
	ticks, err := client.Collect(b.ListSnapshots(b.Ctx, &v1.ListSnapshotsRequest{Session: watched}))
	if err == nil && len(ticks) == 0 {
		err = errors.New("the neighbours were not snapshotted")
	}
	err = errors.Join(err, b.Exec(writer, "sh", "-c", `test "$(stat -c %s heavy)" = 268435456 && pgrep -f conv=notrun[c]`))
	c := report.Compare("ms", busy.creates.P90, "p90 on a quiet node", quiet.creates.P90).Within(2)
	c.Note = fmt.Sprintf("p50 %.1f against %.1f; a command alone has p90 %.1f against %.1f; %s; a neighbour had %d ticks in %.0f s",
		busy.creates.P50, quiet.creates.P50, busy.commands.P90, quiet.commands.P90, busy.pool, len(ticks), time.Since(began).Seconds())
	return []report.Comparison{c}, err
}

type createTimes struct {
	// commands are in a session that is running already. They show what the load costs any work.
	creates, commands report.Figures
	pool              report.PoolUse
}

func timeCreates(b *rig.Bench, running string) (createTimes, error) {
	creates, commands := make([]time.Duration, b.Samples), make([]time.Duration, b.Samples)
	pool, err := b.CountPoolUse(func() (err error) {
		for i := 0; i < b.Samples && err == nil; i++ {
			if err = b.AwaitPool(); err == nil {
				commands[i], err = rig.Timed(func() error { return b.Exec(running, "true") })
			}
			if err == nil {
				creates[i], err = b.CreateAndRun(1, nil)
			}
		}
		return err
	})
	return createTimes{report.Summarise("", creates), report.Summarise("", commands), pool}, err
}
