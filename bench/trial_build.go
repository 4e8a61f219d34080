package main

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/docker/go-units"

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
func buildWithTicks(b *bench) (comparison, error) {
	plain, err := b.builder(withoutTicks)
	if err != nil {
		return comparison{}, err
	}
	ticked, err := b.builder(nil)
	if err != nil {
		return comparison{}, err
	}
	// The sessions take turns, since a machine's speed drifts by more than ticks cost.
	var with, without time.Duration
	builds, began := 0, time.Now()
	for ; without < buildTime; builds++ {
		tookWithout, plainErr := b.buildAndPause(plain)
		tookWith, tickedErr := b.buildAndPause(ticked)
		if err := errors.Join(plainErr, tickedErr); err != nil {
			return comparison{}, err
		}
		with, without = with+tookWith, without+tookWithout
	}
	history, err := client.Collect(b.ListSnapshots(b.ctx, &v1.ListSnapshotsRequest{Session: ticked}))
	ticks := map[v1.SnapshotKind]int{}
	for _, one := range history {
		if one.GetCreateTime().AsTime().After(began) {
			ticks[one.GetKind()]++
		}
	}
	c := compare("s", with.Seconds(), "without ticks", without.Seconds())
	c.Note = fmt.Sprintf("%d builds, %d disk ticks and %d full ones", builds, ticks[v1.SnapshotKind_SNAPSHOT_KIND_DISK], ticks[v1.SnapshotKind_SNAPSHOT_KIND_FULL])
	return c, err
}

// buildAndPause times a build. The pause keeps the session's ticks out of the other's time.
func (b *bench) buildAndPause(id string) (time.Duration, error) {
	took, err := timed(func() error { return b.exec(id, "sh", "-c", build) })
	if err == nil {
		_, err = b.Sessions.PauseSession(b.ctx, &v1.PauseSessionRequest{Session: id})
	}
	return took, err
}

// builder makes a session that has this host's Go, written out.
func (b *bench) builder(schedule *v1.SnapshotSchedule) (string, error) {
	output, err := exec.CommandContext(b.ctx, "go", "env", "GOROOT").Output()
	if err != nil {
		return "", fmt.Errorf("find Go: %w", err)
	}
	root, err := filepath.EvalSymlinks(strings.TrimSpace(string(output)))
	if err != nil {
		return "", err
	}
	id, err := b.subject(2*units.GiB, schedule)
	if err != nil {
		return "", err
	}
	if err := b.UploadDirectory(b.ctx, id, "go", root, client.TransferOptions{}); err != nil {
		return "", err
	}
	_, err = diskSnapshot(b, id)
	return id, err
}
