package trials

import (
	_ "embed"
	"errors"
	"fmt"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/bench/report"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

//go:embed files.py
var files string

const (
	journeyMemory, journeyFiles = 512 * units.MiB, units.GiB
	journeyRounds               = 3
)

// migrationCosts holds the costs of suspending a session to S3, restoring it on a new node, and
// suspending it again.
type migrationCosts struct {
	suspend, restore             time.Duration
	resticBackup, resticRestore  time.Duration
	objects, againBytes, peakRSS int64
}

// measureMigrations measures that a few times, each time with a new fleet.
func measureMigrations(b *rig.Bench) ([]report.Comparison, error) {
	var suspend, backup, restore, resticRestore []time.Duration
	var objects, again, peak int64
	for range journeyRounds {
		j, err := measureMigration(b, journeyFiles, true)
		if err := errors.Join(err, b.CleanUp()); err != nil {
			return nil, err
		}
		suspend, backup = append(suspend, j.suspend), append(backup, j.resticBackup)
		restore, resticRestore = append(restore, j.restore), append(resticRestore, j.resticRestore)
		objects, again, peak = max(objects, j.objects), max(again, j.againBytes), max(peak, j.peakRSS)
	}
	first := report.CompareMedians(suspend, "restic backup", backup).Named("s3-suspend").Within(1)
	first.Note = fmt.Sprintf("%d objects", objects)
	return []report.Comparison{
		first,
		report.CompareMedians(restore, "restic restore", resticRestore).Named("s3-restore").Within(1),
		againstLimit(again, 30*units.MiB).Named("s3-again").Within(1),
		againstLimit(peak, 256*units.MiB).Named("s3-memory").Within(1),
	}, nil
}

func memoryAtTenTimes(b *rig.Bench) (report.Comparison, error) {
	j, err := measureMigration(b, 10*journeyFiles, false)
	c := againstLimit(j.peakRSS, 256*units.MiB)
	c.Note = fmt.Sprintf("suspended in %.0f s, restored in %.0f s", j.suspend.Seconds(), j.restore.Seconds())
	return c, err
}

func againstLimit(bytes, limit int64) report.Comparison {
	return report.Compare("MiB", float64(bytes)/units.MiB, "the limit", float64(limit)/units.MiB)
}

func measureMigration(b *rig.Bench, fileBytes int, withRestic bool) (j migrationCosts, err error) {
	f, err := startFleet(b)
	if err != nil {
		return j, err
	}
	first, err := f.addNode("first")
	if err != nil {
		return j, err
	}
	id, err := sessionWithMemory(f.Bench, journeyMemory, "run")
	if err != nil {
		return j, err
	}
	if err := errors.Join(f.Exec(id, "python3", "-c", files, "files", fmt.Sprint(fileBytes)), f.Exec(id, "sync")); err != nil {
		return j, err
	}
	suspend := func() error {
		_, err := f.Sessions.SuspendSession(f.Ctx, &v1.SuspendSessionRequest{Session: id})
		return err
	}
	if j.objects, _, err = f.added(func() (err error) { j.suspend, err = rig.Timed(suspend); return err }); err != nil {
		return j, err
	}

	second, err := f.addNode("second")
	if err != nil {
		return j, err
	}
	if _, err := f.Nodes.DrainNode(f.Ctx, &v1.DrainNodeRequest{Node: "first"}); err != nil {
		return j, err
	}
	if j.restore, err = rig.Timed(func() error { return f.Exec(id, "true") }); err != nil {
		return j, err
	}
	for range 5 {
		err = errors.Join(err, askForChange(f.Bench, id))
	}
	if err := errors.Join(err, f.Exec(id, "dd", "if=/dev/urandom", "of=change", "bs=1M", "count=5")); err != nil {
		return j, err
	}
	if _, j.againBytes, err = f.added(suspend); err != nil {
		return j, err
	}
	firstPeak, firstErr := f.peakRSS(first)
	secondPeak, secondErr := f.peakRSS(second)
	if j.peakRSS, err = max(firstPeak, secondPeak), errors.Join(firstErr, secondErr); err == nil && withRestic {
		j.resticBackup, j.resticRestore, err = f.timeRestic(first.Volume("restic"), fileBytes)
	}
	return j, err
}
