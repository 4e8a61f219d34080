package main

import (
	"github.com/docker/go-units"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/bench/report"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// trial is one long experiment, which gives one figure or several.
type trial struct {
	name string
	run  func(*bench) ([]report.Comparison, error)
}

var trials = []trial{
	{"create-busy", createOnBusyNode},
	{"restart", clientsAfterRestart},
	{"idle", idleSessions},
	{"crowd", amongManySessions},
	{"nodes", amongManyNodes},
	{"organisations", idleOrganisations},

	{"disk-large", single(diskOfManyFiles, 1.5)},
	{"disk-aged", single(diskAfterManySnapshots("update"), 2)},
	{"disk-aged-inserts", single(diskAfterManySnapshots("insert"), 0)},
	{"pause-small", single(pauseWith(512*units.MiB), 0)},
	{"pause-large", single(pauseWith(4*units.GiB), 0)},
	{"history", single(storedHistory("run"), 1.5)},
	{"history-scattered", single(storedHistory("scattered"), 0)},
	{"build", single(buildWithTicks, 1.05)},
	{"s3", measureMigrations},
	{"s3-memory-large", single(memoryAtTenTimes, 1)},
}

func single(run func(*bench) (report.Comparison, error), target float64) func(*bench) ([]report.Comparison, error) {
	return func(b *bench) ([]report.Comparison, error) {
		c, err := run(b)
		return []report.Comparison{c.Within(target)}, err
	}
}

// withoutTicks leaves a session's snapshots to the trial.
var withoutTicks = &v1.SnapshotSchedule{DiskInterval: durationpb.New(0), FullInterval: durationpb.New(0)}

// startScript runs a Python program in the background, until it has made the file `ready`.
func (b *bench) startScript(id, source string, args ...string) error {
	if _, err := b.Start(b.ctx, id, &v1.Command{Args: append([]string{"python3", "-c", source}, args...)}); err != nil {
		return err
	}
	return b.exec(id, "timeout", "300", "sh", "-c", "until test -e ready; do sleep 0.1; done; sync")
}

// askForChange has that program make its next change.
func (b *bench) askForChange(id string) error { return b.exec(id, "sh", "-c", ": >ask; cat done") }
