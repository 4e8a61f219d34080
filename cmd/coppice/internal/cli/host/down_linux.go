package host

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/drain"
	"github.com/coppice/coppice/cmd/coppice/internal/health"
	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/cmd/coppice/internal/supervisor"
)

func downCommand() *cobra.Command {
	var force bool
	cmd := stackCommand(&cobra.Command{
		Use:   "down",
		Short: "Suspend every session and stop Coppice on this machine",
		Long: "Suspend every session and stop Coppice on this machine. In a fleet, a node's sessions move\n" +
			"to other nodes where they can, and a control host stops without touching any.",
	}, func(ctx context.Context, s *stack.Stack) error { return down(ctx, s, force) })
	cmd.Flags().BoolVar(&force, "force", false, "go on if a session cannot be suspended; it keeps its disk and loses its processes")
	return cmd
}

func down(ctx context.Context, s *stack.Stack, force bool) error {
	if !stack.Exists(s.RuntimeDir) && !stack.IsLocked(s.CommandLock()) {
		return s.CheckNotAliased()
	}
	if err := stack.RequireRoot(); err != nil {
		return err
	}
	if err := s.CheckSupervised(); err != nil {
		return err
	}
	if stack.Exists(s.DataDir) {
		release, err := s.Lock(ctx)
		if err != nil {
			return err
		}
		defer release()
	}

	live := s.Running() || s.MayHaveSandboxes()
	if live {
		if err := saveSessions(ctx, s); err != nil {
			if !force || ctx.Err() != nil {
				return fmt.Errorf("%w\nThe stack was not taken down. Run `coppice down` again, or with --force to keep these sessions' disks and lose their processes", err)
			}
			s.Logf("%v\nGoing on, because of --force.", err)
		}
	}
	if err := supervisor.Stop(s); err != nil {
		return err
	}
	reapErr := hostsetup.DestroySandboxes(s)
	if reapErr != nil && !force {
		return reapErr
	}
	if err := errors.Join(reapErr, hostsetup.Teardown(s)); err != nil {
		return err
	}
	if live {
		s.Logf("Coppice is down.")
	}
	return nil
}

// saveSessions moves or suspends every session of the stack's node. If the supervisor has died,
// it starts the services again for that.
func saveSessions(ctx context.Context, s *stack.Stack) error {
	conf, err := s.Config()
	if err != nil || !s.Runs(conf, stack.Node) {
		return err
	}
	// A supervisor that was just killed holds its lock for a moment longer, so check again on failure.
	if s.Running() {
		if err := drain.Node(ctx, s, conf); err == nil || s.Running() || ctx.Err() != nil {
			return err
		}
	}
	s.Logf("The services are not running; starting them to suspend the sessions.")
	began := time.Now()
	if _, err := supervisor.Launch(ctx, s, false, func(ctx context.Context) error {
		_, err := health.WaitForNode(ctx, s, began, health.MinReadyTimeout, health.Reporting)
		return err
	}); err != nil {
		return err
	}
	return drain.Node(ctx, s, conf)
}
