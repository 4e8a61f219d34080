package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation"
	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// startTimeout limits runsc, which hangs when restoring a TCP connection in a network namespace
// that the guest created. The guest daemon normally refuses such a checkpoint.
const startTimeout = 5 * time.Minute

func (d *driver) Start(ctx context.Context, req *isolationv1.StartRequest) (*isolationv1.StartResponse, error) {
	s, err := d.sandbox(req.GetSandboxId())
	if err != nil {
		return nil, err
	}
	if err := isolation.CheckStart(req); err != nil {
		return nil, err
	}
	// The caller may have given up, and its Destroy may have arrived first.
	if err := ctx.Err(); err != nil {
		return nil, status.FromContextError(err).Err()
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	held, err := s.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer held.release()

	// runsc writes the pid file before the guest runs. After that the disk may have changed, so a
	// retry must take over that attempt or fail.
	if _, err := os.Stat(s.path(pidFile)); err != nil {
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

// boot creates and starts, or restores, with a single runsc process.
func (d *driver) boot(ctx context.Context, s sandbox, held lock, req *isolationv1.StartRequest) error {
	installed, err := d.runsc.find(req.GetRuntimeDir())
	if err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	info := newCheckpointInfo(installed, req)
	guest, verb := req.GetGuestPath(), []string{"run"}
	if dir := req.GetCheckpointDir(); dir != "" {
		if err := info.checkMatches(dir); err != nil {
			return err
		}
		// The sentry holds the pages file open, and loads it while the guest runs.
		guest, verb = filepath.Join(dir, guestFile), []string{"restore", "--image-path=" + dir, "--background=true", "--direct-io=off"}
	}
	if err := s.reset(ctx); err != nil {
		return err
	}
	console, err := d.consoles.open(s)
	if err != nil {
		return err
	}
	err = errors.Join(
		outlive.Save(s.path(cgroupsFile), req.GetCgroupDirs()),
		outlive.Save(s.path(runtimeFile), req.GetRuntimeDir()),
		outlive.Save(s.path(infoFile), info),
		outlive.Save(s.path(specFile), s.spec(req, d.hostFiles)),
		s.writePauseFile(),
		d.guests.link(guest, s.path(guestFile)),
	)
	if err != nil {
		return err
	}

	starting, started := context.WithTimeout(ctx, startTimeout)
	defer started()
	cmd := installed.command(starting, s, held, slices.Concat(
		// The gofer needs no network, and a namespace of its own takes time to make.
		[]string{"--gofer-network-namespace=" + req.GetNetwork().GetNamespacePath(), "--panic-log=" + s.path(panicFile)},
		verb,
		[]string{"--detach", "--bundle=" + s.dir, "--pid-file=" + s.path(pidFile)},
	)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = console, console, console
	defer isolation.Step(ctx, "runsc "+verb[0])()
	if err := s.launch(cmd, req, d.runsc.settings.EmulateCPUID); err != nil {
		return err
	}
	var reserving sync.WaitGroup
	reserving.Go(func() { s.reserveAtStartup(starting) })
	err = cmd.Wait()
	started()
	reserving.Wait()
	if err != nil && ctx.Err() == nil && errors.Is(starting.Err(), context.DeadlineExceeded) {
		return status.Errorf(codes.FailedPrecondition, "runsc %s did not finish in %v: if it is the memory that does not restore, use --disk-only", verb[0], startTimeout)
	}
	if err != nil {
		return fmt.Errorf("runsc %s: %w: %s", verb[0], err, d.consoles.exitMessage(s))
	}
	return nil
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
