package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation"
	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// Prepare has runsc create the container, and holds it at its pid file, which it writes just before
// it opens the checkpoint.
func (d *driver) Prepare(ctx context.Context, prepare *isolationv1.PrepareRequest) (*isolationv1.PrepareResponse, error) {
	req := prepare.GetStart()
	s, err := d.checkStart(ctx, req)
	if err != nil {
		return nil, err
	}
	if _, known := d.prepared.Load(s.id); known {
		return &isolationv1.PrepareResponse{}, nil
	}
	held, err := s.lock(ctx)
	if err != nil {
		return nil, err
	}
	// runsc keeps the lock.
	defer held.file.Close()
	if s.mayHaveRun(true) {
		return nil, status.Error(codes.FailedPrecondition, "the sandbox has been started")
	}
	// Most checkpoints have today's guest daemon.
	run, err := d.create(ctx, s, held, req, req.GetGuestPath(), restoreLater)
	if err != nil {
		return nil, err
	}
	d.prepared.Store(s.id, run)
	if err := ctx.Err(); err != nil {
		// The caller's Destroy may be waiting for the lock already.
		run.pid.open()
		return nil, status.FromContextError(err).Err()
	}
	return &isolationv1.PrepareResponse{}, nil
}

func (d *driver) Start(ctx context.Context, req *isolationv1.StartRequest) (*isolationv1.StartResponse, error) {
	s, err := d.checkStart(ctx, req)
	if err != nil {
		return nil, err
	}
	if err := d.restorePrepared(ctx, s, req); err != nil {
		return nil, err
	}
	held, err := s.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer held.release()

	// Once the guest has run the disk may have changed, so a retry must take over that attempt or fail.
	if !s.mayHaveRun(req.GetCheckpointDir() != "") {
		if err := d.boot(ctx, s, held, req); err != nil {
			return nil, err
		}
	}
	sentry, err := d.findSentry(ctx, s)
	if err != nil {
		return nil, status.Errorf(codes.FailedPrecondition, "the sandbox ended as it started (%v): %s", err, d.consoles.exitMessage(s))
	}
	started := &isolationv1.StartResponse{}
	if _, err := outlive.Load(s.path(markFile), &started.DiskMark); err != nil {
		return nil, err
	}
	started.Handle, err = outlive.NewHandle(s.id, handleVersion, sentry)
	return started, err
}

// checkStart checks a request, and makes its sandbox's directory.
func (d *driver) checkStart(ctx context.Context, req *isolationv1.StartRequest) (sandbox, error) {
	s, err := d.sandbox(req.GetSandboxId())
	if err != nil {
		return s, err
	}
	if err := isolation.CheckStart(req); err != nil {
		return s, err
	}
	// The caller may have given up, and its Destroy may have arrived first.
	if err := ctx.Err(); err != nil {
		return s, status.FromContextError(err).Err()
	}
	return s, os.MkdirAll(s.dir, 0o700)
}

// mayHaveRun reports whether the guest may have run. Before it does, runsc writes the pid file, and
// for a restore follows the link to the checkpoint.
func (s sandbox) mayHaveRun(restored bool) bool {
	pid, err := os.Stat(s.path(pidFile))
	_, unlinked := os.Lstat(s.path(imageLink))
	return err == nil && pid.Size() > 0 && (!restored || unlinked == nil)
}

// restorePrepared lets a prepared runsc restore the checkpoint. If it cannot, it is killed, and the
// sandbox can be started anew.
func (d *driver) restorePrepared(ctx context.Context, s sandbox, req *isolationv1.StartRequest) error {
	prepared, found := d.prepared.LoadAndDelete(s.id)
	if !found {
		return nil
	}
	run, dir := prepared.(*startingRunsc), req.GetCheckpointDir()
	if dir == "" || !run.waiting() || run.info.checkMatches(dir) != nil || !d.guests.same(filepath.Join(dir, guestFile), s.path(guestFile)) {
		defer run.pid.open()
		return s.kill(ctx)
	}
	err := os.Symlink(dir, s.path(imageLink))
	if run.pid.open(); err != nil {
		return err
	}
	return d.await(ctx, s, run)
}

// boot creates and starts, or restores, with a single runsc process.
func (d *driver) boot(ctx context.Context, s sandbox, held lock, req *isolationv1.StartRequest) error {
	guest, how := req.GetGuestPath(), bootNow
	if dir := req.GetCheckpointDir(); dir != "" {
		guest, how = filepath.Join(dir, guestFile), restoreNow
	}
	run, err := d.create(ctx, s, held, req, guest, how)
	if err != nil {
		return err
	}
	return d.await(ctx, s, run)
}

// reset cleans up an attempt that was interrupted before the guest ran.
func (s sandbox) reset(ctx context.Context) error {
	if err := s.stop(ctx); err != nil {
		return err
	}
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		if entry.Name() != lockFile {
			err = errors.Join(err, os.RemoveAll(s.path(entry.Name())))
		}
	}
	return err
}

// findSentry returns the process in the pid file, after checking that the sentry answers.
func (d *driver) findSentry(ctx context.Context, s sandbox) (outlive.Process, error) {
	sentry, err := s.sentry()
	if err != nil {
		return sentry, err
	}
	return sentry, d.controls.use(ctx, s, func(conn *control) error {
		started, err := conn.started(s.id)
		if err == nil && !started {
			err = errors.New("its daemon is not running")
		}
		return err
	})
}
