package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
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

// creation says how a container is created.
type creation struct {
	guest string
	// verb is runsc's subcommand, and the flags that are particular to it.
	verb []string
	// mountRoot runs in the container's mount namespace.
	mountRoot func() error
}

// startingRunsc is a runsc process that creates or starts a container.
type startingRunsc struct {
	container
	verb string
	cmd  *exec.Cmd
}

// restoreVerb has the sentry hold the pages file open, and load it while the guest runs.
func (s sandbox) restoreVerb() []string {
	return []string{"restore", "--image-path=" + s.path(imageLink), "--background=true", "--direct-io=off", "--detach"}
}

func (c container) command(ctx context.Context, s sandbox, held lock, req *isolationv1.StartRequest, verb []string) *exec.Cmd {
	cmd := c.installed.command(context.WithoutCancel(ctx), s, held, slices.Concat(
		// The gofer needs no network, and a namespace of its own takes time to make.
		[]string{"--gofer-network-namespace=" + req.GetNetwork().GetNamespacePath(), "--panic-log=" + s.path(panicFile)},
		verb,
		[]string{"--bundle=" + s.dir},
	)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = c.console, c.console, c.console
	return cmd
}

// create starts runsc on a new bundle, but does not wait for it.
func (d *driver) create(ctx context.Context, s sandbox, held lock, req *isolationv1.StartRequest, how creation) (*startingRunsc, error) {
	defer isolation.Step(ctx, "mount and launch")()
	installed, err := d.runsc.find(req.GetRuntimeDir())
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	run := &startingRunsc{container: container{installed: installed, info: newCheckpointInfo(installed, req)}, verb: how.verb[0]}
	if dir := req.GetCheckpointDir(); dir != "" {
		if err := run.info.checkMatches(dir); err != nil {
			return nil, err
		}
	}
	if err := s.reset(ctx); err != nil {
		return nil, err
	}
	if run.console, err = d.consoles.open(s); err != nil {
		return nil, err
	}
	// Destroy finds the processes by this file.
	if err := outlive.Save(s.path(cgroupsFile), req.GetCgroupDirs()); err != nil {
		return nil, err
	}
	run.cmd = run.command(ctx, s, held, req, how.verb)
	err = s.launch(run.cmd, req, d.runsc.settings.EmulateCPUID, func() ([]byte, error) {
		spec, err := json.Marshal(s.spec(req, d.hostFiles))
		return spec, errors.Join(err,
			outlive.Save(s.path(runtimeFile), req.GetRuntimeDir()),
			outlive.Save(s.path(infoFile), run.info),
			s.writePauseFile(),
			d.guests.link(how.guest, s.path(guestFile)),
			how.mountRoot(),
		)
	})
	if err != nil {
		return nil, errors.Join(err, run.abandon())
	}
	return run, nil
}

// abandon ends a runsc that may have been started.
func (r *startingRunsc) abandon() error {
	if r.cmd.Process == nil {
		return nil
	}
	err := r.cmd.Process.Kill()
	_ = r.cmd.Wait() // It has been killed.
	return err
}

// await waits until runsc has done its work.
func (d *driver) await(ctx context.Context, s sandbox, run *startingRunsc) error {
	defer isolation.Step(ctx, "runsc "+run.verb)()
	starting, started := context.WithTimeout(ctx, startTimeout)
	defer started()
	defer context.AfterFunc(starting, func() { _ = run.cmd.Process.Kill() })()
	var reserving sync.WaitGroup
	reserving.Go(func() { s.reserveAtStartup(starting) })
	err := run.cmd.Wait()
	started()
	reserving.Wait()
	if err != nil && ctx.Err() == nil && errors.Is(starting.Err(), context.DeadlineExceeded) {
		return status.Errorf(codes.FailedPrecondition, "runsc %s did not finish in %v: if it is the memory that does not restore, use --disk-only", run.verb, startTimeout)
	}
	if err != nil {
		return fmt.Errorf("runsc %s: %w: %s", run.verb, err, d.consoles.exitMessage(s))
	}
	return nil
}
