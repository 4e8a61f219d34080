package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation"
	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// container is one that runsc has created on an empty root, and that waits for a disk and a checkpoint.
type container struct {
	installed *installation
	info      checkpointInfo
	console   *os.File
	gofer     outlive.Process
}

// Prepare starts the gofer and the sentry, which is about half of a restore.
func (d *driver) Prepare(ctx context.Context, prepare *isolationv1.PrepareRequest) (*isolationv1.PrepareResponse, error) {
	req := prepare.GetStart()
	s, err := d.checkStart(ctx, req)
	if err != nil {
		return nil, err
	}
	held, err := s.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer held.release()
	if s.mayHaveRun(true) {
		return nil, status.Error(codes.FailedPrecondition, "the sandbox has been started")
	}
	d.prepared.Delete(s.id)

	var root os.FileInfo
	// Most checkpoints have today's guest daemon.
	run, err := d.create(ctx, s, held, req, creation{
		guest: req.GetGuestPath(), verb: []string{"create", "--pid-file=" + s.path(createdFile)},
		mountRoot: func() (err error) {
			root, err = s.mountEmptyRoot()
			return err
		},
	})
	if err != nil {
		return nil, err
	}
	if err := d.await(ctx, s, run); err != nil || !run.installed.canReplaceRoot() {
		return &isolationv1.PrepareResponse{}, err
	}
	if run.gofer, err = findGofer(ctx, req.GetCgroupDirs()[0], root); err != nil {
		return nil, err
	}
	d.prepared.Store(s.id, run.container)
	return &isolationv1.PrepareResponse{}, nil
}

// restorePrepared restores the checkpoint into the sandbox's prepared container. If there is none
// that fits, no guest runs, and the sandbox can be started anew.
func (d *driver) restorePrepared(ctx context.Context, s sandbox, held lock, req *isolationv1.StartRequest) error {
	found, ok := d.prepared.LoadAndDelete(s.id)
	if !ok {
		return nil
	}
	prepared, dir := found.(container), req.GetCheckpointDir()
	if dir == "" || prepared.info.checkMatches(dir) != nil || !d.guests.same(filepath.Join(dir, guestFile), s.path(guestFile)) || prepared.gofer.Check() != nil {
		return nil //nolint:nilerr // The new start reports a checkpoint that fits no container.
	}
	run, err := s.launchRestore(ctx, held, prepared, req)
	if err != nil {
		slog.Warn("a prepared container could not be used, so another is created", "error", err)
		return nil
	}
	return d.await(ctx, s, run)
}

// launchRestore gives a container its disk, while runsc initialises and then waits to open its log.
// If a step fails, runsc finds no checkpoint and exits.
func (s sandbox) launchRestore(ctx context.Context, held lock, prepared container, req *isolationv1.StartRequest) (*startingRunsc, error) {
	defer isolation.Step(ctx, "mount and launch")()
	logGate, err := newGate(s.path(logFile))
	if err != nil {
		return nil, err
	}
	defer logGate.open()
	run := &startingRunsc{container: prepared, verb: "restore"}
	run.cmd = run.command(ctx, s, held, req, append([]string{"--log=" + s.path(logFile)}, s.restoreVerb()...))
	start := func() error {
		return onNewThread(func() error { return outlive.StartInGroups(run.cmd, req.GetCgroupDirs()) })
	}
	setUp := func() error {
		err := s.mountDisk(req.GetDiskPath(), func(mount *os.File) error { return replaceRoot(prepared.gofer, mount) })
		if err != nil {
			return err
		}
		if err := os.Rename(s.path(createdFile), s.path(pidFile)); err != nil {
			return err
		}
		return os.Symlink(req.GetCheckpointDir(), s.path(imageLink))
	}
	if err := inOrder(logGate.order(start, setUp)...); err != nil {
		return nil, errors.Join(err, run.abandon())
	}
	return run, nil
}
