// Package entrypoint implements `coppice service`, with which a container engine or Nomad runs
// each service by itself, in place of the supervisor. docs/services.md describes it.
package entrypoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/coppice/coppice/cmd/coppice/internal/drain"
	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup"
	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup/prereq"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/internal/config"
)

// Prepare does everything that `up` does before it starts the services. They may already be
// running.
func Prepare(ctx context.Context, s *stack.Stack, opts hostsetup.Options) error {
	if err := stack.RequireRoot(); err != nil {
		return err
	}
	conf, err := opts.Settings()
	if err != nil {
		return err
	}
	conf.Edge.Listen = cmp.Or(conf.Edge.Listen, hostsetup.DefaultEdgeAddress)
	release, err := s.Lock(ctx)
	if err != nil {
		return err
	}
	defer release()
	if err := errors.Join(validate(s, conf, opts), hostsetup.CheckHost(s, conf)); err != nil {
		return err
	}
	ids, err := s.EnsureIdentity(opts.FirstID)
	if err != nil {
		return err
	}
	if opts.FirstID != 0 && opts.FirstID != ids.FirstID {
		return fmt.Errorf("the files in %s are owned by the ids from %d, so --first-id cannot change", s.DataDir, ids.FirstID)
	}
	if err := hostsetup.Provision(ctx, s, &conf, opts.Token); err != nil {
		return err
	}
	if !s.Unsupervised() {
		err = s.WriteManifest(ids, nil)
	}
	if s.Runs(conf, stack.Node) {
		err = errors.Join(err, prereq.MakeLoopFiles())
	}
	if err == nil {
		err = hostsetup.Prepare(s, conf, opts)
	}
	if err == nil && s.Runs(conf, stack.Node) {
		err = os.WriteFile(s.StartedMarker(), nil, 0o644)
	}
	if err != nil {
		return err
	}
	s.Logf("%s is prepared as %s.", s.DataDir, hostsetup.DescribeRole(conf))
	return s.WriteManifest(ids, s.ServicesFor(conf))
}

// validate refuses the settings that work only under `up`.
func validate(s *stack.Stack, conf config.Config, opts hostsetup.Options) error {
	if stack.Exists(s.RuntimeDir) && !s.Unsupervised() {
		return fmt.Errorf("`coppice up` has the stack in %s: run `coppice down` first", s.DataDir)
	}
	if opts.FirstID < 0 || opts.FirstID > stack.MaxFirstID {
		return fmt.Errorf("--first-id must be from 1 to %d", stack.MaxFirstID)
	}
	if _, _, err := net.SplitHostPort(opts.APIAddress); opts.APIAddress != "" && (err != nil || strings.ContainsAny(opts.APIAddress, " \t\r\n$#'\",")) {
		return fmt.Errorf("--api-address must be HOST:PORT, and not %q", opts.APIAddress)
	}
	for _, address := range []string{conf.Scheduler.Listen, conf.Edge.Listen, conf.Fleet.Listen, conf.Fleet.NodeListen} {
		if strings.HasSuffix(address, ":0") {
			return fmt.Errorf("%s picks a random port, which the other services and clients could not find: name a port", address)
		}
	}
	for _, path := range append(hostsetup.UnprivilegedPrograms(s, conf), s.DataPath("state")) {
		for dir := filepath.Dir(path); dir != "/"; dir = filepath.Dir(dir) {
			if info, err := os.Stat(dir); err == nil && info.Mode()&0o001 == 0 {
				return fmt.Errorf("the services run as users of their own, who may not enter %s: run `chmod o+x` on it, or use another place", dir)
			}
		}
	}
	return nil
}

// Leave moves or suspends every session of the node, whose services must be running.
func Leave(ctx context.Context, s *stack.Stack, storeHistory bool) error {
	if err := stack.RequireRoot(); err != nil {
		return err
	}
	conf, err := s.Config()
	if err != nil || !s.Unsupervised() || !s.Runs(conf, stack.Node) {
		return fmt.Errorf("no node is prepared in %s", s.DataDir)
	}
	if !storeHistory {
		return drain.Node(ctx, s, conf)
	} else if !conf.Fleet.Joined() {
		return errors.New("--store-history is for a node of a fleet")
	}
	return drain.LeaveFleet(ctx, s, true)
}

// Release destroys the sandboxes and undoes Prepare. The services must have stopped.
func Release(ctx context.Context, s *stack.Stack) error {
	if err := stack.RequireRoot(); err != nil {
		return err
	}
	if !stack.Exists(s.RuntimeDir) {
		return nil
	}
	release, err := s.Lock(ctx)
	if err != nil {
		return err
	}
	defer release()
	if !s.Unsupervised() {
		return fmt.Errorf("`coppice up` has the stack in %s: run `coppice down`", s.DataDir)
	}
	for _, v := range stack.Services {
		if s.Listening(v) {
			return fmt.Errorf("the %s of %s is running: stop its services first", v.Name, s.DataDir)
		}
	}
	if s.MayHaveSandboxes() {
		if err := prereq.MakeLoopFiles(); err != nil {
			return err
		}
	}
	if err := hostsetup.DestroySandboxes(s); err != nil {
		return err
	}
	return hostsetup.Teardown(s)
}
