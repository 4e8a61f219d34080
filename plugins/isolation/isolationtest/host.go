package isolationtest

import (
	"context"
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/isolation"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

// host plays the node for one test case.
type host struct {
	*suite
	t      testbed.T
	ctx    context.Context
	dir    string
	plugin *pluginhost.Plugin
	driver isolationv1.IsolationServiceClient
}

func (s *suite) newHost(t testbed.T) *host {
	ctx, cancel := context.WithTimeout(context.Background(), s.scaled(caseTimeout))
	t.Cleanup(cancel)
	h := &host{suite: s, t: t, ctx: ctx, dir: filepath.Join(s.volume, newID())}
	var err error
	h.plugin, err = pluginhost.Start(pluginhost.Spec{
		Contract: isolation.Contract, Path: s.config.Plugin, Settings: s.config.Settings, Env: s.config.Env, StateDir: h.stateDir(),
	})
	require.NoError(t, err)
	t.Cleanup(h.plugin.Close)
	h.driver = isolationv1.NewIsolationServiceClient(h.plugin)
	if s.described == nil {
		s.described, err = h.driver.Describe(ctx, &isolationv1.DescribeRequest{})
		require.NoError(t, err)
	}
	require.Equal(t, isolationv1.Health_HEALTH_HEALTHY, s.described.GetHealth(), s.described.GetReason())
	return h
}

func newID() string { return strings.ToLower(rand.Text()[:20]) }

func (h *host) stateDir() string { return filepath.Join(h.dir, "state") }

func (h *host) newDir() string {
	dir := filepath.Join(h.dir, newID())
	require.NoError(h.t, os.Mkdir(dir, 0o750))
	return dir
}

func (h *host) clone(image string) string {
	clone := filepath.Join(h.dir, newID()+".ext4")
	testbed.Run(h.t, "cp", "--reflink=always", image, clone)
	return clone
}

// killPlugin returns once the plugin is gone. The next call starts another.
func (h *host) killPlugin() {
	pid := h.plugin.PID()
	require.NoError(h.t, syscall.Kill(pid, syscall.SIGKILL))
	h.eventually("the plugin ends", func() bool { return syscall.Kill(pid, 0) != nil })
}

func (h *host) eventually(what string, done func() bool) {
	h.t.Helper()
	for !done() {
		require.NoError(h.t, h.ctx.Err(), "waiting until %s", what)
		time.Sleep(h.scaled(5 * time.Millisecond))
	}
}

func (h *host) requireCode(want codes.Code, err error) {
	h.t.Helper()
	require.Equal(h.t, want, status.Code(err), "%v", err)
}
