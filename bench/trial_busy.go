package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/docker/go-units"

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
func createOnBusyNode(b *bench) ([]report.Comparison, error) {
	quiet, _, err := b.timeCreates()
	if err != nil {
		return nil, err
	}
	var watched string
	for i := 0; i < neighbours && err == nil; i++ {
		if watched, err = b.subject(0, nil); err == nil {
			_, err = b.background(watched, dirtyDisk)
		}
	}
	writer, writerErr := b.subject(units.GiB, nil)
	if err := errors.Join(err, writerErr); err != nil {
		return nil, err
	}
	if _, err := b.background(writer, heavyWriter); err != nil {
		return nil, err
	}
	began := time.Now()
	busy, pool, err := b.timeCreates()
	if err != nil {
		return nil, err
	}
	ticks, err := client.Collect(b.ListSnapshots(b.ctx, &v1.ListSnapshotsRequest{Session: watched}))
	if err == nil && len(ticks) == 0 {
		err = errors.New("the neighbours were not snapshotted")
	}
	err = errors.Join(err, b.exec(writer, "sh", "-c", `test "$(stat -c %s heavy)" = 268435456 && pgrep -f conv=notrun[c]`))
	c := report.Compare("ms", busy.P90, "p90 on a quiet node", quiet.P90).Within(2)
	c.Note = fmt.Sprintf("p50 %.1f against %.1f; %s; a neighbour had %d ticks in %.0f s", busy.P50, quiet.P50, pool, len(ticks), time.Since(began).Seconds())
	return []report.Comparison{c}, err
}

func (b *bench) timeCreates() (report.Figures, report.PoolUse, error) {
	times := make([]time.Duration, b.samples)
	pool, err := b.countPoolUse(func() (err error) {
		for i := 0; i < len(times) && err == nil; i++ {
			if err = b.awaitPool(); err == nil {
				times[i], err = b.createAndRun(1, nil)
			}
		}
		return err
	})
	return report.Summarise("", times), pool, err
}
