package rig

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Create creates a session, and returns its id.
func (b *Bench) Create(req *v1.CreateSessionRequest) (string, error) {
	response, err := b.Sessions.CreateSession(b.Ctx, req)
	return response.GetSession().GetId(), err
}

// Subject makes a session that stays awake, and is removed when the row ends.
func (b *Bench) Subject(memory uint64, schedule *v1.SnapshotSchedule) (string, error) {
	id, err := b.Create(&v1.CreateSessionRequest{
		Size: &v1.Size{MemoryBytes: memory}, SnapshotSchedule: schedule, IdlePolicy: &v1.IdlePolicy{PauseAfter: durationpb.New(0)},
	})
	if err == nil {
		b.Later(func() error { return b.Remove(id) })
	}
	return id, err
}

// Remove deletes sessions, even after the run was interrupted.
func (b *Bench) Remove(ids ...string) (err error) {
	for _, id := range ids {
		_, failure := b.Sessions.DeleteSession(context.WithoutCancel(b.Ctx), &v1.DeleteSessionRequest{Session: id})
		err = errors.Join(err, failure)
	}
	return err
}

// Exec runs a command, which must succeed.
func (b *Bench) Exec(id string, args ...string) error { return b.ExecTo(io.Discard, id, args...) }

// ExecTo is Exec, with somewhere for the output to go.
func (b *Bench) ExecTo(stdout io.Writer, id string, args ...string) error {
	var complaint strings.Builder
	result, err := b.Run(b.Ctx, id, &v1.Command{Args: args}, client.Streams{Stdout: stdout, Stderr: &complaint})
	if code := result.Exit.GetCode(); code != 0 {
		return fmt.Errorf("%q exited with %d: %s", args, code, &complaint)
	}
	return err
}

// Background starts a shell script that runs until its session is deleted.
func (b *Bench) Background(id, script string) (processID string, err error) {
	process, err := b.Start(b.Ctx, id, &v1.Command{Args: []string{"bash", "-c", script}})
	return process.GetId(), err
}

// CreateAndRun times count creates at once, until each has run a command. It then deletes them.
func (b *Bench) CreateAndRun(count int, size *v1.Size) (time.Duration, error) {
	ids := make([]string, count)
	took, err := Timed(func() error {
		return Together(count, count, func(i int) (err error) {
			if ids[i], err = b.Create(&v1.CreateSessionRequest{Size: size}); err != nil {
				return err
			}
			return b.Exec(ids[i], "true")
		})
	})
	if err != nil {
		return 0, err
	}
	return took, Together(count, count, func(i int) error { return b.Remove(ids[i]) })
}

// DiskSnapshot times a disk snapshot, until it is local.
func (b *Bench) DiskSnapshot(id string) (time.Duration, error) {
	return b.snapshot(id, v1.SnapshotKind_SNAPSHOT_KIND_DISK)
}

// FullSnapshot times a full snapshot, until it is local.
func (b *Bench) FullSnapshot(id string) (time.Duration, error) {
	return b.snapshot(id, v1.SnapshotKind_SNAPSHOT_KIND_FULL)
}

func (b *Bench) snapshot(id string, kind v1.SnapshotKind) (time.Duration, error) {
	return Timed(func() error {
		_, err := b.Snapshots.CreateSnapshot(b.Ctx, &v1.CreateSnapshotRequest{Session: id, Kind: kind})
		return err
	})
}

// Suspend times a suspend.
func (b *Bench) Suspend(id string) (time.Duration, error) {
	return Timed(func() error {
		_, err := b.Sessions.SuspendSession(b.Ctx, &v1.SuspendSessionRequest{Session: id})
		return err
	})
}

// GoRoot returns where this host's Go is.
func (b *Bench) GoRoot() (string, error) {
	output, err := exec.CommandContext(b.Ctx, "go", "env", "GOROOT").Output()
	if err != nil {
		return "", fmt.Errorf("find Go: %w", err)
	}
	return filepath.EvalSymlinks(strings.TrimSpace(string(output)))
}

// WithGo makes a session with a copy of this host's Go, flushed to its disk.
func (b *Bench) WithGo(schedule *v1.SnapshotSchedule, script string) (string, error) {
	root, err := b.GoRoot()
	if err != nil {
		return "", err
	}
	id, err := b.Subject(2*units.GiB, schedule)
	if err != nil {
		return "", err
	}
	if err := b.UploadDirectory(b.Ctx, id, "go", root, client.TransferOptions{}); err != nil {
		return "", err
	}
	if err := b.Exec(id, "sh", "-c", script); err != nil {
		return "", err
	}
	_, err = b.DiskSnapshot(id)
	return id, err
}

// ThenPause times a script. A pause, and a stored snapshot of it, keep the session's ticks
// and uploads out of the baseline's time.
func (b *Bench) ThenPause(id, script string) (time.Duration, error) {
	took, err := Timed(func() error { return b.Exec(id, "sh", "-c", script) })
	if err == nil {
		_, err = b.Sessions.PauseSession(b.Ctx, &v1.PauseSessionRequest{Session: id})
	}
	if err == nil {
		_, err = b.Snapshots.CreateSnapshot(b.Ctx, &v1.CreateSnapshotRequest{Session: id, Kind: v1.SnapshotKind_SNAPSHOT_KIND_FULL, WaitStored: true})
	}
	return took, err
}
