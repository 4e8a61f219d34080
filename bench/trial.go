package main

import (
	"fmt"
	"io"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/protobuf/types/known/durationpb"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// trial is one long experiment, which gives one figure or several.
type trial struct {
	name string
	run  func(*bench) ([]comparison, error)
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

func single(run func(*bench) (comparison, error), target float64) func(*bench) ([]comparison, error) {
	return func(b *bench) ([]comparison, error) {
		c, err := run(b)
		return []comparison{c.within(target)}, err
	}
}

// comparison is a trial's figure.
type comparison struct {
	Name     string  `json:"name"`
	Unit     string  `json:"unit"`
	Value    float64 `json:"value"`
	Baseline struct {
		Name  string  `json:"name"`
		Value float64 `json:"value"`
	} `json:"baseline"`
	Ratio   float64 `json:"ratio"`
	Target  float64 `json:"target,omitempty"`
	Reached *bool   `json:"reached,omitempty"`
	Note    string  `json:"note,omitempty"`
}

func compare(unit string, value float64, baseline string, baselineValue float64) comparison {
	c := comparison{Unit: unit, Value: value, Ratio: value / baselineValue}
	c.Baseline.Name, c.Baseline.Value = baseline, baselineValue
	return c
}

func compareMedians(own []time.Duration, baseline string, base []time.Duration) comparison {
	return compare("ms", percentile(own, 50), baseline, percentile(base, 50))
}

// named is for one of a trial's several figures.
func (c comparison) named(name string) comparison {
	c.Name = name
	return c
}

// within sets the highest acceptable ratio. Zero means no target.
func (c comparison) within(target float64) comparison {
	if target > 0 {
		c.Target, c.Reached = target, new(c.Ratio <= target)
	}
	return c
}

func printComparisons(table io.Writer, all []comparison) {
	fmt.Fprintln(table, "\nTRIAL\tFIGURE\tBASELINE\tITS FIGURE\tRATIO\tTARGET\tNOTE")
	for _, c := range all {
		target := "-"
		if c.Reached != nil {
			target = fmt.Sprintf("%.2f, %s", c.Target, outcome(*c.Reached))
		}
		fmt.Fprintf(table, "%s\t%.1f %s\t%s\t%.1f %s\t%.3f\t%s\t%s\n", c.Name, c.Value, c.Unit, c.Baseline.Name, c.Baseline.Value, c.Unit, c.Ratio, target, c.Note)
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
