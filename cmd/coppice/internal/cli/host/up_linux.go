package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/health"
	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/cmd/coppice/internal/supervisor"
	"github.com/coppice/coppice/internal/config"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func upCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Run Coppice on this machine",
		Long: "Run Coppice on this machine. It needs root, and builds the base template on first use.\n" +
			"With --fleet or --join it is one host of several.\n" +
			"Without --detach it stays in the foreground, and Ctrl-C does what `coppice down` does.",
	}
	opts := addStackFlags(cmd)
	var detach, restart bool
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "return once a create would succeed")
	cmd.Flags().BoolVar(&restart, "restart", false, "replace a running stack's services with the installed programs and these settings; sandboxes run on")
	return stackCommand(cmd, func(ctx context.Context, s *stack.Stack) error { return up(ctx, s, *opts, detach, restart) })
}

func up(ctx context.Context, s *stack.Stack, opts hostsetup.Options, detach, restart bool) error {
	if err := stack.RequireRoot(); err != nil {
		return err
	}
	conf, err := opts.Settings()
	if err != nil {
		return err
	}
	// Lock creates the data directory, so check first: a refused `up` must leave nothing behind.
	if !stack.Exists(s.RuntimeDir) {
		if err := hostsetup.Preflight(s, conf); err != nil {
			return err
		}
	}
	release, err := s.Lock(ctx)
	if err != nil {
		return err
	}
	defer release()

	if s.Running() && !restart {
		if err := upWhileRunning(ctx, s, detach); err == nil || s.Running() {
			return err
		}
	}
	ready, lifetime, err := start(ctx, s, conf, opts, !detach)
	if err != nil {
		return err
	}
	if err := announce(ctx, s, ready); err != nil || detach {
		return err
	}
	release()
	return stayInForeground(ctx, lifetime, s)
}

// upWhileRunning is `up` for a stack that is already running. It fails if the supervisor dies
// meanwhile.
func upWhileRunning(ctx context.Context, s *stack.Stack, detach bool) error {
	if !detach {
		return fmt.Errorf("the stack in %s is already running: `coppice down` stops it", s.DataDir)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for s.Running() && ctx.Err() == nil {
			time.Sleep(stack.PollInterval)
		}
		cancel(supervisor.ErrStopped)
	}()
	s.Logf("The stack in %s is already running, and keeps its programs and settings unless you pass --restart.", s.DataDir)
	ready, err := health.WaitForNode(ctx, s, time.Time{}, health.MinReadyTimeout, health.Ready)
	if err != nil {
		return err
	}
	return announce(ctx, s, ready)
}

// start brings the stack up, or on failure leaves it as it was. lifetime ends when the
// supervisor exits.
func start(ctx context.Context, s *stack.Stack, conf config.Config, opts hostsetup.Options, foreground bool) (ready *coppicev1.Node, lifetime context.Context, err error) {
	if err := hostsetup.Preflight(s, conf); err != nil {
		return nil, nil, err
	}
	if err := hostsetup.Provision(ctx, s, &conf, opts.Token); err != nil {
		return nil, nil, err
	}

	adopting := s.MayHaveSandboxes()
	if s.Running() {
		s.Logf("Restarting the services. Sandboxes run on.")
	} else if adopting {
		s.Logf("The last run was not taken down; adopting its sandboxes.")
	}
	if err = supervisor.Stop(s); err == nil && !adopting {
		err = hostsetup.Teardown(s)
	}
	if err != nil {
		return nil, nil, err
	}
	defer func() {
		switch {
		case err == nil:
		case adopting:
			err = fmt.Errorf("%w\nThe last run's sandboxes live on. Run `coppice up` again, or `coppice down --force` to destroy them", err)
		default:
			// Whatever kept the node from starting may make this fail too, but then there are no sandboxes.
			_ = hostsetup.DestroySandboxes(s)
			err = errors.Join(err, hostsetup.Teardown(s))
		}
	}()

	if err := hostsetup.ResolveAddresses(&conf); err != nil {
		return nil, nil, err
	}
	if err := hostsetup.Prepare(s, conf, opts); err != nil {
		return nil, nil, err
	}
	began, want := time.Now(), health.Ready
	if conf.Node.PoolSize > 0 && !conf.Fleet.Joined() {
		want = health.Warm
	}
	lifetime, err = supervisor.Launch(ctx, s, foreground, func(ctx context.Context) (err error) {
		// A host that needs a long guest timeout is also slow to boot its first guest.
		ready, err = health.WaitForNode(ctx, s, began, max(health.MinReadyTimeout, 12*conf.Node.GuestTimeout), health.OrDiskFull(want, uint64(conf.Node.MinFreeDisk)))
		return err
	})
	return ready, lifetime, err
}

func announce(ctx context.Context, s *stack.Stack, ready *coppicev1.Node) error {
	conf, err := s.Config()
	if err != nil {
		return err
	}
	if conf.Fleet.Joined() {
		s.Logf("Node %s is up.", ready.GetId())
	} else if access, err := client.StackConfig(s.DataDir); err != nil {
		return err
	} else {
		s.Logf("Coppice is up at %s, and its edge at %s. Clients find both through %s.", access.Addr, conf.Edge.Listen, s.DataPath("client.env"))
		printConsoleLink(ctx, s, access)
	}
	if ready == nil {
		s.Logf("Nodes join it at %s, with what `coppice node token` prints.", conf.Fleet.Listen)
	} else if s.Logf("Isolation: %s. %s", ready.GetIsolation(), ready.GetIsolationReason()); !ready.GetReady() {
		s.Logf("No session can start yet: %s.", ready.GetProblem())
	}
	if _, err := health.CheckStorage(ctx, s, conf); err != nil {
		s.Logf("Warning: %v.", err)
	}
	risks, _ := health.RedisRisks(ctx, s, conf)
	for _, risk := range risks {
		s.Logf("Warning: %s.", risk)
	}
	return nil
}

// stayInForeground waits until ctx ends, and then takes the stack down.
func stayInForeground(ctx, lifetime context.Context, s *stack.Stack) error {
	s.Logf("Press Ctrl-C to suspend every session and stop.")
	for {
		select {
		case <-lifetime.Done():
			if err := context.Cause(lifetime); !errors.Is(err, supervisor.ErrStopped) {
				return fmt.Errorf("%w; its sandboxes live on until `coppice up` adopts them or `coppice down` suspends them", err)
			}
			return nil
		case <-ctx.Done():
		}
		// A second signal interrupts the suspends.
		downCtx, stop := untilSignal(context.Background())
		err := down(downCtx, s, false)
		if err == nil || !s.Running() {
			stop()
			return err
		}
		s.Logf("%v", err)
		next, stopNext := untilSignal(context.Background())
		defer stopNext()
		stop()
		ctx = next
	}
}

// printConsoleLink prints a sign-in link with the operator's rights, unless the output goes to
// the journal, where others could read it.
func printConsoleLink(ctx context.Context, s *stack.Stack, access client.Config) {
	if stderrIsJournal() {
		s.Logf("`coppice console` prints a link that signs in to the console.")
	} else if link, err := consoleLink(ctx, access); err != nil {
		s.Logf("Warning: there is no link to the console: %s.", status.Convert(err).Message())
	} else {
		s.Logf("This signs in to the console once, and `coppice console` prints another: %s", link)
	}
}

// stderrIsJournal compares the stream itself, because a desktop's terminals also inherit
// JOURNAL_STREAM.
func stderrIsJournal() bool {
	var stream unix.Stat_t
	return unix.Fstat(unix.Stderr, &stream) == nil && os.Getenv("JOURNAL_STREAM") == fmt.Sprintf("%d:%d", stream.Dev, stream.Ino)
}

func consoleLink(ctx context.Context, access client.Config) (string, error) {
	api, err := client.New(access)
	if err != nil {
		return "", err
	}
	defer api.Close()
	ctx, cancel := context.WithTimeout(ctx, stack.CallTimeout)
	defer cancel()
	return api.ConsoleLink(ctx)
}
