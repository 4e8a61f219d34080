package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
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

// sequel is what runsc does once it has created the container.
type sequel int

const (
	bootNow sequel = iota
	restoreNow
	restoreLater
)

// startingRunsc is a runsc process that starts a sandbox.
type startingRunsc struct {
	verb string
	info checkpointInfo
	// pid is the gate at which it waits, for restoreLater.
	pid  gate
	kill func() error
	// exited is closed once err is set.
	exited chan struct{}
	err    error
}

func (r *startingRunsc) waiting() bool {
	select {
	case <-r.exited:
		return false
	default:
		return r.pid.shut
	}
}

// create mounts the disk and starts runsc, but does not wait for it.
func (d *driver) create(ctx context.Context, s sandbox, held lock, req *isolationv1.StartRequest, guest string, then sequel) (*startingRunsc, error) {
	defer isolation.Step(ctx, "mount and launch")()
	installed, err := d.runsc.find(req.GetRuntimeDir())
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	run := &startingRunsc{info: newCheckpointInfo(installed, req), exited: make(chan struct{})}
	if then == restoreNow {
		if err := run.info.checkMatches(req.GetCheckpointDir()); err != nil {
			return nil, err
		}
	}
	if err := s.reset(ctx); err != nil {
		return nil, err
	}
	console, err := d.consoles.open(s)
	if err != nil {
		return nil, err
	}
	// Destroy finds the processes by this file.
	if err := outlive.Save(s.path(cgroupsFile), req.GetCgroupDirs()); err != nil {
		return nil, err
	}

	// The sentry holds the pages file open, and loads it while the guest runs.
	verb := []string{"restore", "--image-path=" + s.path(imageLink), "--background=true", "--direct-io=off"}
	switch then {
	case bootNow:
		verb = []string{"run"}
	case restoreNow:
		err = os.Symlink(req.GetCheckpointDir(), s.path(imageLink))
	case restoreLater:
		run.pid, err = newGate(s.path(pidFile))
	}
	if err != nil {
		return nil, err
	}
	cmd := installed.command(context.WithoutCancel(ctx), s, held, slices.Concat(
		// The gofer needs no network, and a namespace of its own takes time to make.
		[]string{"--gofer-network-namespace=" + req.GetNetwork().GetNamespacePath(), "--panic-log=" + s.path(panicFile)},
		verb,
		[]string{"--detach", "--bundle=" + s.dir, "--pid-file=" + s.path(pidFile)},
	)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = console, console, console

	err = s.launch(cmd, req, d.runsc.settings.EmulateCPUID, func() ([]byte, error) {
		spec, err := json.Marshal(s.spec(req, d.hostFiles))
		return spec, errors.Join(err,
			outlive.Save(s.path(runtimeFile), req.GetRuntimeDir()),
			outlive.Save(s.path(infoFile), run.info),
			s.writePauseFile(),
			d.guests.link(guest, s.path(guestFile)),
		)
	})
	if cmd.Process != nil {
		run.verb, run.kill = verb[0], cmd.Process.Kill
		go func() {
			run.err = cmd.Wait()
			close(run.exited)
		}()
	}
	if err != nil {
		run.pid.open()
	}
	return run, err
}

// await waits until runsc has started the guest.
func (d *driver) await(ctx context.Context, s sandbox, run *startingRunsc) error {
	defer isolation.Step(ctx, "runsc "+run.verb)()
	starting, started := context.WithTimeout(ctx, startTimeout)
	defer started()
	defer context.AfterFunc(starting, func() { _ = run.kill() })()
	var reserving sync.WaitGroup
	reserving.Go(func() { s.reserveAtStartup(starting) })
	<-run.exited
	started()
	reserving.Wait()
	if run.err != nil && ctx.Err() == nil && errors.Is(starting.Err(), context.DeadlineExceeded) {
		return status.Errorf(codes.FailedPrecondition, "runsc %s did not finish in %v: if it is the memory that does not restore, use --disk-only", run.verb, startTimeout)
	}
	if run.err != nil {
		return fmt.Errorf("runsc %s: %w: %s", run.verb, run.err, d.consoles.exitMessage(s))
	}
	return nil
}
