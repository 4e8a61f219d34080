//go:build long

package teams

import (
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// These tests stop and kill the stack's services, so they do not run in parallel.

// freeze stops a service until thaw is called.
func (o *keyOwner) freeze(service string) (thaw func()) {
	pid, err := theStack.PID(o.ctx, service)
	require.NoError(o.t, err)
	require.NoError(o.t, syscall.Kill(pid, syscall.SIGSTOP))
	thaw = sync.OnceFunc(func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
	o.t.Cleanup(thaw)
	return thaw
}

func (o *keyOwner) kill(services ...string) {
	for _, service := range services {
		require.NoError(o.t, theStack.Signal(o.ctx, service, syscall.SIGKILL))
	}
}

func TestAnOwnKeySurvivesTheCrashOfEveryService(t *testing.T) {
	o := newKeyOwner(t, testbed.Vault(t))
	w := o.startWork()
	o.developer.coppice("snapshot", "--wait-stored", w.id)

	t.Log("in the middle of a rewrap")
	o.freeze("snapshotter")
	setting := make(chan struct{})
	go func() {
		defer close(setting)
		_, _ = o.set(o.token, o.keyFlags("main")...)
	}()
	o.await(keyActive, "")
	require.True(t, o.status().GetRewrapping())
	o.kill("scheduler", "credentials", "snapshotter")
	<-setting
	o.eventually(func(t *assert.CollectT) { assert.False(t, o.status().GetRewrapping()) })
	require.NotEmpty(t, o.requireRewrapped())

	t.Log("after a revocation, with nothing stored yet")
	o.freeze("snapshotter")
	o.revoke()
	o.await(keyRevoking, "denies")
	o.awaitSession(w.id, v1.SessionState_SESSION_STATE_SUSPENDING)
	o.kill("credentials", "scheduler", "node", "redis", "snapshotter")
	o.await(keyRevoked, "denies")
	o.requireCleared(w.id)

	t.Log("while the key is revoked")
	require.NoError(t, theStack.Down())
	require.NoError(t, theStack.Up())
	o.admin, o.developer = o.memberWith(o.admin.secret), o.memberWith(o.developer.secret)
	require.Contains(t, o.developer.fails("restore", w.id), "key is revoked")
	o.enable()
	o.requireRestored(w)
}

func TestANodeThatMissedARevocationIsClearedWhenItReturns(t *testing.T) {
	o := newKeyOwner(t, testbed.Vault(t))
	o.mustSet(o.token, o.keyFlags("main")...)
	stored, unstored := o.startWork(), o.startWork()
	o.developer.coppice("snapshot", "--full", "--wait-stored", stored.id)
	o.write(stored.id, "never stored")
	o.developer.coppice("snapshot", stored.id)

	thaw := o.freeze("node")
	o.revoke()
	o.await(keyRevoked, "denies")
	require.EqualValues(t, 1, o.status().GetUnclearedNodes())
	require.Contains(t, o.awaitSession(stored.id, v1.SessionState_SESSION_STATE_SUSPENDED).GetStateReason(), "lacks any work since")
	require.Contains(t, o.awaitSession(unstored.id, v1.SessionState_SESSION_STATE_FAILED).GetStateReason(), "its work is lost")
	require.DirExists(t, theStack.Volume("snapshots", stored.id))
	thaw()
	o.requireCleared(stored.id, unstored.id)

	o.enable()
	o.awaitSession(stored.id, v1.SessionState_SESSION_STATE_RUNNING)
	require.Contains(t, o.developer.fails("exec", stored.id, "--", "true"), "work was lost")
	require.Equal(t, "at work", o.read(stored.id))
	require.Contains(t, o.developer.coppice("ps", stored.id), stored.process)
}
