//go:build upgrade

package upgrade

import (
	"bytes"
	"net"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/testbed"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// A fleet's control hosts are upgraded one at a time, so schedulers of both releases share Redis for a while.
// Here the old scheduler has no host of its own, so its calls to the other services may fail.
func TestRollingUpgradeOfSchedulers(t *testing.T) {
	r := startOldRelease(t)
	w := r.populate()
	oldScheduler := r.secondScheduler()
	old, stopOld := r.start(oldScheduler)
	r.useNewBuild()
	require.NoError(t, r.Restart())

	t.Log("only the old scheduler changes templates, and both start sessions from them")
	_, err := old.Templates.TagTemplate(r.ctx, &v1.TagTemplateRequest{Template: "warm", Name: "meanwhile"})
	require.NoError(t, err)
	_, err = r.connect(r.Config.Scheduler.Listen).Templates.TagTemplate(r.ctx, &v1.TagTemplateRequest{Template: "warm", Name: "refused"})
	assert.Equal(t, codes.Unavailable, status.Code(err), err)
	for _, scheduler := range []*client.Client{old, r.Client} {
		created, err := scheduler.Sessions.CreateSession(r.ctx, &v1.CreateSessionRequest{Template: "meanwhile"})
		require.NoError(t, err)
		assert.Equal(t, w.files["paused"], r.sh(created.GetSession().GetId(), readFiles))
		// The old scheduler boots any template whose memory is of another runtime build.
		if scheduler != old {
			assert.Equal(t, w.tokens["paused"], r.sh(created.GetSession().GetId(), readToken))
		}
	}

	r.checkAddresses(w)

	t.Log("once the old scheduler has stopped, it cannot start again")
	stopOld()
	r.coppice("template", "rm", "meanwhile")
	output, err := oldScheduler("127.0.0.1:0").CombinedOutput()
	assert.Error(t, err)
	assert.Contains(t, string(output), "upgrade Coppice")

	r.checkOrganisation(w)
	r.checkSessionsAndTemplates(w)
}

// connect returns a client of one scheduler, which does not repeat its calls.
func (r *rig) connect(address string) *client.Client {
	access, err := client.StackConfig(r.DataDir)
	require.NoError(r.t, err)
	access.Addr, access.RetryFor = address, -1
	connected, err := client.New(access)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = connected.Close() })
	return connected
}

// secondScheduler prepares a scheduler with the stack's current program and settings, but with addresses of its own.
func (r *rig) secondScheduler() func(address string) *exec.Cmd {
	program, dir := filepath.Join(filepath.Dir(r.Program), "coppice-scheduler"), testbed.Dir(r.t)
	testbed.Run(r.t, "cp", filepath.Join(r.DataDir, "run", "config.yaml"), dir)
	return func(address string) *exec.Cmd {
		cmd := exec.CommandContext(r.ctx, program, "--config", filepath.Join(dir, "config.yaml"))
		cmd.Env = []string{
			"COPPICE__SCHEDULER__LISTEN=" + address,
			"COPPICE__SCHEDULER__FLEET_LISTEN=unix:" + filepath.Join(dir, "fleet"),
			"COPPICE__SCHEDULER__APPROVAL_LISTEN=unix:" + filepath.Join(dir, "approvals"),
		}
		return cmd
	}
}

func (r *rig) start(scheduler func(address string) *exec.Cmd) (_ *client.Client, stop func()) {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(r.t, err)
	require.NoError(r.t, free.Close())
	var log bytes.Buffer
	cmd := scheduler(free.Addr().String())
	cmd.Stderr = &log
	require.NoError(r.t, cmd.Start())
	stop = sync.OnceFunc(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_ = cmd.Wait()
	})
	r.t.Cleanup(func() {
		if stop(); r.t.Failed() {
			r.t.Logf("--- the second scheduler\n%s", &log)
		}
	})

	second := r.connect(free.Addr().String())
	r.eventually(func(c *assert.CollectT) {
		_, err := second.Templates.GetTemplate(r.ctx, &v1.GetTemplateRequest{Template: "warm"})
		assert.NoError(c, err)
	})
	return second, stop
}
