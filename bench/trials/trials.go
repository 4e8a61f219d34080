// Package trials holds the benchmark's long experiments.
package trials

import (
	"github.com/docker/go-units"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/bench/report"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Trial is one long experiment, which gives one figure or several.
type Trial struct {
	Name string
	Run  func(*rig.Bench) ([]report.Comparison, error)
}

// All lists the trials in the order that they are run.
var All = []Trial{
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
	{"templates", manyTemplates},
	{"s3", measureMigrations},
	{"s3-memory-large", single(memoryAtTenTimes, 1)},
}

func single(run func(*rig.Bench) (report.Comparison, error), target float64) func(*rig.Bench) ([]report.Comparison, error) {
	return func(b *rig.Bench) ([]report.Comparison, error) {
		c, err := run(b)
		return []report.Comparison{c.Within(target)}, err
	}
}

// withoutTicks leaves a session's snapshots to the trial.
var withoutTicks = &v1.SnapshotSchedule{DiskInterval: durationpb.New(0), FullInterval: durationpb.New(0)}

// startScript runs a Python program in the background, until it has made the file `ready`.
func startScript(b *rig.Bench, id, source string, args ...string) error {
	if _, err := b.Start(b.Ctx, id, &v1.Command{Args: append([]string{"python3", "-c", source}, args...)}); err != nil {
		return err
	}
	return b.Exec(id, "timeout", "300", "sh", "-c", "until test -e ready; do sleep 0.1; done; sync")
}

// askForChange has that program make its next change.
func askForChange(b *rig.Bench, id string) error { return b.Exec(id, "sh", "-c", ": >ask; cat done") }
