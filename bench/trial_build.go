package main

import (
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
	builds := 0
	without, err := timed(func() (err error) {
		for began := time.Now(); err == nil && time.Since(began) < buildTime; builds++ {
			err = b.exec(plain, "sh", "-c", build)
		}
		return err
	})
	if err != nil {
		return comparison{}, err
	}

	ticked, err := b.builder(nil)
	if err != nil {
		return comparison{}, err
	}
	began := time.Now()
	with, err := timed(func() (err error) {
		for i := 0; err == nil && i < builds; i++ {
			err = b.exec(ticked, "sh", "-c", build)
		}
		return err
	})
	if err != nil {
		return comparison{}, err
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
