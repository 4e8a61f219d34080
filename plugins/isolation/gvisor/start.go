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

func (d *driver) Start(ctx context.Context, req *isolationv1.StartRequest) (*isolationv1.StartResponse, error) {
	s, err := d.checkStart(ctx, req)
	if err != nil {
		return nil, err
	}
	held, err := s.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer held.release()
	if err := d.restorePrepared(ctx, s, held, req); err != nil {
		return nil, err
	}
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

// mayHaveRun reports whether the guest may have run. Before it does there is a pid file, and for a
// restore also the link to the checkpoint.
func (s sandbox) mayHaveRun(restored bool) bool {
	_, err := os.Stat(s.path(pidFile))
	_, unlinked := os.Lstat(s.path(imageLink))
	return err == nil && (!restored || unlinked == nil)
}

// boot creates and starts, or restores, with a single runsc process.
func (d *driver) boot(ctx context.Context, s sandbox, held lock, req *isolationv1.StartRequest) error {
	how := creation{guest: req.GetGuestPath(), verb: []string{"run", "--detach"}}
	how.mountRoot = func() error { return s.mountDisk(req.GetDiskPath(), s.placeRoot) }
	if dir := req.GetCheckpointDir(); dir != "" {
		how.guest, how.verb = filepath.Join(dir, guestFile), s.restoreVerb()
		how.mountRoot = func() error {
			return errors.Join(os.Symlink(dir, s.path(imageLink)), s.mountDisk(req.GetDiskPath(), s.placeRoot))
		}
	}
	how.verb = append(how.verb, "--pid-file="+s.path(pidFile))
	run, err := d.create(ctx, s, held, req, how)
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
