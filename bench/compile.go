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
	// The repository is of Go's own commands, some 4,000 files.
	makeRepository     = `cp -r go/src/cmd origin && cd origin && git init -q && git add . && git -c user.name=b -c user.email=b commit -qm all && git gc -q`
	checkoutAndCompile = `cd /home/user && export HOME=$PWD GOTMPDIR=$PWD GOTOOLCHAIN=local CGO_ENABLED=0 &&
		git -c safe.directory='*' clone -q --no-local origin work && go/bin/go build regexp encoding/json`
	clearCompile = `cd /home/user && rm -rf work .cache/go-build`
)

// withGo makes a session with a copy of this host's Go, flushed to its disk.
func (b *bench) withGo(schedule *v1.SnapshotSchedule, script string) (string, error) {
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
	if err := b.exec(id, "sh", "-c", script); err != nil {
		return "", err
	}
	_, err = diskSnapshot(b, id)
	return id, err
}

func compileInSession(b *bench) (sample, error) {
	id, err := b.withGo(nil, makeRepository)
	b.compiler = id
	return func() (time.Duration, error) {
		if err := b.exec(id, "sh", "-c", clearCompile); err != nil {
			return 0, err
		}
		return b.thenPause(id, checkoutAndCompile)
	}, err
}

// thenPause times a script. A pause, and a stored snapshot of it, keep the session's ticks
// and uploads out of the baseline's time.
func (b *bench) thenPause(id, script string) (time.Duration, error) {
	took, err := timed(func() error { return b.exec(id, "sh", "-c", script) })
	if err == nil {
		_, err = b.Sessions.PauseSession(b.ctx, &v1.PauseSessionRequest{Session: id})
	}
	if err == nil {
		_, err = b.Snapshots.CreateSnapshot(b.ctx, &v1.CreateSnapshotRequest{Session: id, Kind: v1.SnapshotKind_SNAPSHOT_KIND_FULL, WaitStored: true})
	}
	return took, err
}

var runscCompile = series{"the same under runsc", func(b *bench) (sample, error) {
	root, err := b.scratch()
	if err == nil {
		err = b.export(b.compiler, root)
	}
	if err != nil {
		return nil, err
	}
	sandbox, err := b.startBare(root)
	return func() (time.Duration, error) {
		if err := sandbox.exec("sh", "-c", clearCompile); err != nil {
			return 0, err
		}
		return timed(func() error { return sandbox.exec("sh", "-c", checkoutAndCompile) })
	}, err
}}
