// Package egress tests what sandboxes can reach and how they use secrets, with real
// clients in real sandboxes. Every host is a server of the tests' own on loopback.
//
// All tests share one stack. One that restarts a part of it uses exclusive, and runs
// alone; the others use shared, and run in parallel afterwards.
package egress

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

const (
	testTime   = 5 * time.Minute
	settleTime = time.Minute
)

// world is the stack, and all that its sandboxes can reach.
type world struct {
	*stack.Stack
	internet *internet
}

var (
	theWorld   world
	startWorld = sync.OnceValue(func() (err error) {
		if theWorld.internet, err = newInternet(); err != nil {
			return err
		}
		theWorld.Stack, err = stack.Start(theWorld.internet.options())
		return err
	})
)

func TestMain(m *testing.M) {
	code := m.Run()
	if theWorld.Stack != nil {
		if err := theWorld.Close(); err != nil {
			fmt.Fprintln(os.Stderr, "FAIL:", err)
			code = 1
		}
	}
	if theWorld.internet != nil {
		_ = os.Remove(theWorld.internet.caFile)
	}
	os.Exit(code)
}

// rig is one test's use of the world. Its methods fail the test on an error.
type rig struct {
	world
	t   *testing.T
	ctx context.Context
}

// shared is for tests that touch only their own sessions, hosts and secrets.
func shared(t *testing.T) *rig {
	t.Parallel()
	return exclusive(t)
}

// exclusive is for tests that break the stack, and leave it working.
func exclusive(t *testing.T) *rig {
	require.NoError(t, startWorld())
	ctx, cancel := context.WithTimeout(context.Background(), stack.Scaled(testTime))
	t.Cleanup(cancel)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(theWorld.Logs(8))
		}
	})
	return &rig{world: theWorld, t: t, ctx: ctx}
}

// coppice runs a command that must succeed, and returns its trimmed standard output.
func (r *rig) coppice(args ...string) string {
	r.t.Helper()
	output, err := r.Coppice(r.ctx, args...)
	require.NoError(r.t, err)
	return output
}

// setSecret runs `coppice secret set`. All tests share the names: see host.secretName.
func (r *rig) setSecret(name, value string, flags ...string) {
	r.t.Helper()
	cmd := r.Command(r.ctx, append([]string{"secret", "set", name}, flags...)...)
	cmd.Stdin = strings.NewReader(value)
	output, err := cmd.CombinedOutput()
	require.NoError(r.t, err, "%s", output)
}

// restart kills a part of the stack, and waits until the supervisor has started another.
func (r *rig) restart(part string) {
	r.t.Helper()
	old, err := r.PID(r.ctx, part)
	require.NoError(r.t, err)
	require.NoError(r.t, syscall.Kill(old, syscall.SIGKILL))
	r.eventually(func(c *assert.CollectT) {
		pid, err := r.PID(r.ctx, part)
		require.NoError(c, err)
		assert.NotEqual(c, old, pid)
	})
}

func (r *rig) eventually(check func(*assert.CollectT)) {
	r.t.Helper()
	require.EventuallyWithT(r.t, check, stack.Scaled(settleTime), stack.Scaled(50*time.Millisecond))
}
