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
	testTimeout       = 5 * time.Minute
	eventuallyTimeout = time.Minute
)

// environment is the stack and the fake internet that its sandboxes can reach.
type environment struct {
	*stack.Stack
	internet *internet
}

var (
	sharedEnvironment environment
	startEnvironment  = sync.OnceValue(func() (err error) {
		if sharedEnvironment.internet, err = newInternet(); err != nil {
			return err
		}
		sharedEnvironment.Stack, err = stack.Start(sharedEnvironment.internet.options())
		return err
	})
)

func TestMain(m *testing.M) {
	code := m.Run()
	if sharedEnvironment.Stack != nil {
		if err := sharedEnvironment.Close(); err != nil {
			fmt.Fprintln(os.Stderr, "FAIL:", err)
			code = 1
		}
	}
	if sharedEnvironment.internet != nil {
		_ = os.Remove(sharedEnvironment.internet.caFile)
	}
	os.Exit(code)
}

// rig gives one test access to the environment. Its methods fail the test on an error.
type rig struct {
	environment
	t   *testing.T
	ctx context.Context
}

// shared is for tests that touch only their own sessions, hosts and secrets.
func shared(t *testing.T) *rig {
	t.Parallel()
	return exclusive(t)
}

// exclusive is for tests that disrupt the stack. They must leave it working.
func exclusive(t *testing.T) *rig {
	require.NoError(t, startEnvironment())
	ctx, cancel := context.WithTimeout(context.Background(), stack.Scaled(testTimeout))
	t.Cleanup(cancel)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(sharedEnvironment.Logs(8))
		}
	})
	return &rig{environment: sharedEnvironment, t: t, ctx: ctx}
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
	require.EventuallyWithT(r.t, check, stack.Scaled(eventuallyTimeout), stack.Scaled(50*time.Millisecond))
}
