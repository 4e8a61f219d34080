package stack

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/host"
	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/config"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (s *stack) up(ctx context.Context, flags options, detach bool) error {
	if _, err := host.Root(); err != nil {
		return err
	}
	conf, err := flags.settings()
	if err != nil {
		return err
	}
	// Refuse what can be refused before anything is made.
	if !exists(s.runtimeDir) {
		if err := s.preflight(conf); err != nil {
			return err
		}
	}
	release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()

	if s.running() && !flags.restart {
		if err := s.upAgain(ctx, detach); err == nil || s.running() {
			return err
		}
	}
	ready, life, err := s.start(ctx, conf, flags, !detach)
	if err != nil {
		return err
	}
	if err := s.announce(ctx, ready); err != nil || detach {
		return err
	}
	release()
	return s.attend(ctx, life)
}

// upAgain is `up` on a stack that is running. It fails if the supervisor dies meanwhile.
func (s *stack) upAgain(ctx context.Context, detach bool) error {
	if !detach {
		return fmt.Errorf("the stack in %s is already running: `coppice down` stops it", s.dataDir)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for s.running() && ctx.Err() == nil {
			time.Sleep(pollTime)
		}
		cancel(errStopped)
	}()
	s.say("The stack in %s is already running, and keeps its programs and settings unless you pass --restart.", s.dataDir)
	ready, err := s.awaitNode(ctx, time.Time{}, minReadyTime, isReady)
	if err != nil {
		return err
	}
	return s.announce(ctx, ready)
}

// start brings the stack up, or leaves things as they were. See launch for life.
func (s *stack) start(ctx context.Context, conf config.Config, flags options, tied bool) (ready *coppicev1.Node, life context.Context, err error) {
	if err := s.preflight(conf); err != nil {
		return nil, nil, err
	}
	if err := s.provide(ctx, &conf, flags.token); err != nil {
		return nil, nil, err
	}

	adopting := s.mayHaveSandboxes()
	if s.running() {
		s.say("Restarting the services. Sandboxes run on.")
	} else if adopting {
		s.say("The last run was not taken down; adopting its sandboxes.")
	}
	if err = s.stopServices(); err == nil && !adopting {
		err = s.dismantle()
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
			// What kept the node from starting may keep it from reaping, with nothing to reap.
			_ = s.reap()
			err = errors.Join(err, s.dismantle())
		}
	}()

	if err := claimAddresses(&conf); err != nil {
		return nil, nil, err
	}
	if err := s.prepare(conf, int64(flags.volumeSize)); err != nil {
		return nil, nil, err
	}
	began, test := time.Now(), isReady
	if conf.Node.PoolSize > 0 && !conf.Fleet.Joined() {
		test = isWarm
	}
	life, err = s.launch(ctx, tied, func(ctx context.Context) (err error) {
		// A host whose guests are slow is slow to boot the first of them too.
		ready, err = s.awaitNode(ctx, began, max(minReadyTime, 12*conf.Node.GuestTimeout), orFull(test, uint64(conf.Node.MinFreeDisk)))
		return err
	})
	return ready, life, err
}

// provide gives a node its place in the fleet, and the base image.
func (s *stack) provide(ctx context.Context, conf *config.Config, token string) (err error) {
	if conf.Fleet.Joined() {
		if conf.Node.ID, err = s.enrol(ctx, *conf, token); err != nil {
			return err
		}
	}
	if conf.Node.BaseImage == "" && s.offersBase(*conf) {
		if s.buildsImage(*conf) {
			s.say("Building the base template, which takes about a minute, once.")
		}
		if conf.Node.BaseImage, err = baseimage.Ensure(ctx, baseimage.CacheDir, s.stderr); err != nil {
			return err
		}
	}
	return nil
}

func (s *stack) announce(ctx context.Context, ready *coppicev1.Node) error {
	conf, err := s.effective()
	if err != nil {
		return err
	}
	if conf.Fleet.Joined() {
		s.say("Node %s is up.", ready.GetId())
	} else if access, err := client.StackConfig(s.dataDir); err != nil {
		return err
	} else {
		s.say("Coppice is up at %s, and its edge at %s. Clients find both through %s.", access.Addr, conf.Edge.Listen, s.data("client.env"))
		s.offerConsole(ctx, access)
	}
	if ready == nil {
		s.say("Nodes join it at %s, with what `coppice node token` prints.", conf.Fleet.Listen)
	} else if s.say("Isolation: %s. %s", ready.GetIsolation(), ready.GetIsolationReason()); !ready.GetReady() {
		s.say("No session can start yet: %s.", ready.GetProblem())
	}
	if _, err := s.checkStorage(ctx, conf); err != nil {
		s.say("Warning: %v.", err)
	}
	risks, _ := s.redisRisks(ctx, conf)
	for _, risk := range risks {
		s.say("Warning: %s.", risk)
	}
	return nil
}

// attend stays in the foreground, and takes the stack down when ctx ends.
func (s *stack) attend(ctx, life context.Context) error {
	s.say("Press Ctrl-C to suspend every session and stop.")
	for {
		select {
		case <-life.Done():
			if err := context.Cause(life); !errors.Is(err, errStopped) {
				return fmt.Errorf("%w; its sandboxes live on until `coppice up` adopts them or `coppice down` suspends them", err)
			}
			return nil
		case <-ctx.Done():
		}
		// A second signal interrupts the suspends.
		downCtx, stop := untilSignal(context.Background())
		err := s.down(downCtx, false)
		if err == nil || !s.running() {
			stop()
			return err
		}
		s.say("%v", err)
		next, stopNext := untilSignal(context.Background())
		defer stopNext()
		stop()
		ctx = next
	}
}
