package trials

import (
	_ "embed"
	"fmt"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/bench/report"
)

//go:embed database.py
var sqlite string

// diskOfManyFiles snapshots two sessions in turn, each time after the same small change.
func diskOfManyFiles(b *rig.Bench) (report.Comparison, error) {
	const rounds = 50
	var ids [2]string
	var took [2][]time.Duration
	for i, size := range []int{5 * units.GiB, 50 * units.MiB} {
		var err error
		if ids[i], err = b.Subject(units.GiB, withoutTicks); err != nil {
			return report.Comparison{}, err
		}
		script := fmt.Sprintf("mkdir files && head -c %d /dev/urandom | split -a 5 -b 256K - files/", size)
		if err := b.Exec(ids[i], "sh", "-c", script); err != nil {
			return report.Comparison{}, err
		}
	}
	for range 1 + rounds {
		for i, id := range ids {
			if err := b.Exec(id, "sh", "-c", "head -c 1M /dev/urandom >change"); err != nil {
				return report.Comparison{}, err
			}
			one, err := b.DiskSnapshot(id)
			if err != nil {
				return report.Comparison{}, err
			}
			took[i] = append(took[i], one)
		}
	}
	c := report.CompareMedians(took[0][1:], "with 50MiB of files", took[1][1:])
	c.Note = "the first, which writes the files out, took " + took[0][0].Round(time.Millisecond).String()
	return c, nil
}

// diskAfterManySnapshots snapshots a database after each of its commits, which
// "update" or "insert".
func diskAfterManySnapshots(commits string) func(*rig.Bench) (report.Comparison, error) {
	return func(b *rig.Bench) (report.Comparison, error) {
		const many, compared = 1000, 20
		id, err := b.Subject(units.GiB, withoutTicks)
		if err == nil {
			err = startScript(b, id, sqlite, commits)
		}
		if err == nil {
			_, err = b.DiskSnapshot(id) // This writes out the database as it was loaded.
		}
		took := make([]time.Duration, many+compared)
		for i := 0; i < len(took) && err == nil; i++ {
			if err = askForChange(b, id); err == nil {
				took[i], err = b.DiskSnapshot(id)
			}
		}
		return report.CompareMedians(took[many:], "the first snapshots", took[:compared]), err
	}
}
