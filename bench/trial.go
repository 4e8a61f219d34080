package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/protobuf/types/known/durationpb"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// trial is a row that is one long experiment, and not many samples.
type trial struct {
	name string
	run  func(*bench) (comparison, error)
	// target is the highest ratio that will do. Zero means that there is none.
	target float64
}

var trials = []trial{
	{name: "disk-large", run: diskOfManyFiles, target: 1.5},
	{name: "disk-aged", run: diskAfterManySnapshots("update"), target: 2},
	{name: "disk-aged-inserts", run: diskAfterManySnapshots("insert")},
	{name: "pause-small", run: pauseWith(512 * units.MiB)},
	{name: "pause-large", run: pauseWith(4 * units.GiB)},
	{name: "history", run: storedHistory("run"), target: 1.5},
	{name: "history-scattered", run: storedHistory("scattered")},
	{name: "build", run: buildWithTicks, target: 1.05},
	{name: "s3-suspend", run: againstRestic("backup", func(j journey) (_, _ time.Duration) { return j.suspend, j.resticBackup }), target: 1},
	{name: "s3-restore", run: againstRestic("restore", func(j journey) (_, _ time.Duration) { return j.restore, j.resticRestore }), target: 1},
	{name: "s3-again", run: worstAgainst(30*units.MiB, func(j journey) int64 { return j.againBytes }), target: 1},
	{name: "s3-memory", run: worstAgainst(256*units.MiB, func(j journey) int64 { return j.peakRSS }), target: 1},
	{name: "s3-memory-large", run: memoryAtTenTimes, target: 1},
}

// comparison is a trial's result.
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
	return compare("ms", summarise("", own).P50, baseline, summarise("", base).P50)
}

func (b *bench) try(t trial) (comparison, error) {
	c, err := t.run(b)
	if c.Name, c.Target = t.name, t.target; t.target > 0 {
		c.Reached = new(c.Ratio <= t.target)
	}
	for _, id := range slices.Backward(b.subjects) {
		err = errors.Join(err, b.remove(id))
	}
	b.subjects = nil
	return c, err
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

// subject makes a session that is removed when the trial ends.
func (b *bench) subject(memory uint64, schedule *v1.SnapshotSchedule) (string, error) {
	b.creates++
	response, err := b.Sessions.CreateSession(b.ctx, &v1.CreateSessionRequest{
		Size: &v1.Size{MemoryBytes: memory}, SnapshotSchedule: schedule,
		IdlePolicy: &v1.IdlePolicy{PauseAfter: durationpb.New(0)},
	})
	if err == nil {
		b.subjects = append(b.subjects, response.GetSession().GetId())
	}
	return response.GetSession().GetId(), err
}

// startScript runs a Python program in the background, until it has made the file `ready`.
func (b *bench) startScript(id, source string, args ...string) error {
	if _, err := b.Start(b.ctx, id, &v1.Command{Args: append([]string{"python3", "-c", source}, args...)}); err != nil {
		return err
	}
	return b.exec(id, "timeout", "300", "sh", "-c", "until test -e ready; do sleep 0.1; done; sync")
}

// askForChange has that program make its next change.
func (b *bench) askForChange(id string) error { return b.exec(id, "sh", "-c", ": >ask; cat done") }
