// Package e2e tests Coppice as its users meet it: real stacks, real sandboxes,
// the public API and the command line. See package stack for the variables that
// pick the driver. No test depends on which driver that is.
package e2e

import (
	"context"
	"flag"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/config"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	testTime   = 5 * time.Minute
	settleTime = time.Minute
	poolSize   = 2
	// maxProcesses is low, so that a test fills the table quickly.
	maxProcesses = 64
)

// lazyStack starts when a test first asks for it, and lasts to the end of the run.
type lazyStack struct {
	poolGrowth int

	once  sync.Once
	stack *stack.Stack
	err   error
}

var (
	sharedStack = lazyStack{poolGrowth: config.Default().Node.PoolGrowth}
	// Its tests count the node's sandboxes.
	exclusiveStack = lazyStack{poolGrowth: 1}
)

func (l *lazyStack) get(t *testing.T) *stack.Stack {
	l.once.Do(func() {
		l.stack, l.err = stack.Start(stack.Options{Settings: map[string]any{
			"node.pool_size": poolSize, "node.pool_growth": l.poolGrowth, "node.max_processes": maxProcesses,
		}})
	})
	require.NoError(t, l.err)
	return l.stack
}

func TestMain(m *testing.M) {
	// Most tests spend their time waiting. The command line can still say otherwise.
	_ = flag.Set("test.parallel", strconv.Itoa(max(4, runtime.GOMAXPROCS(0)))) // It fails only for a flag that does not exist.
	code := m.Run()
	for _, l := range []*lazyStack{&sharedStack, &exclusiveStack} {
		if l.stack == nil {
			continue
		}
		if err := l.stack.Close(); err != nil {
			fmt.Fprintln(os.Stderr, "FAIL:", err)
			code = 1
		}
	}
	os.Exit(code)
}

// rig is one test's use of a stack.
type rig struct {
	*stack.Stack
	t   *testing.T
	ctx context.Context
}

// shared is for tests that touch only their own sessions. They run in parallel.
func shared(t *testing.T) *rig {
	t.Parallel()
	return newRig(t, sharedStack.get(t))
}

// exclusive is for tests that break a stack, and leave it working. They run one at a time.
func exclusive(t *testing.T) *rig { return newRig(t, exclusiveStack.get(t)) }

// private starts a stack for one test.
func private(t *testing.T, options stack.Options) *rig {
	s, err := stack.Start(options)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return newRig(t, s)
}

func newRig(t *testing.T, s *stack.Stack) *rig {
	ctx, cancel := context.WithTimeout(context.Background(), stack.Scaled(testTime))
	t.Cleanup(cancel)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(s.Logs(8))
		}
	})
	return &rig{Stack: s, t: t, ctx: ctx}
}

// run runs a subtest on the same stack.
func (r *rig) run(name string, test func(*testing.T, *rig)) {
	r.t.Run(name, func(t *testing.T) { test(t, newRig(t, r.Stack)) })
}

func (r *rig) eventually(check func(*assert.CollectT)) {
	r.t.Helper()
	require.EventuallyWithT(r.t, check, stack.Scaled(settleTime), stack.Scaled(50*time.Millisecond))
}

// reconfigure restarts the stack with one more setting, until the test ends.
func (r *rig) reconfigure(key string, value any) {
	restart := func() {
		require.NoError(r.t, r.Down())
		require.NoError(r.t, r.Up())
	}
	r.t.Cleanup(func() {
		delete(r.Settings, key)
		restart()
	})
	r.Settings[key] = value
	restart()
}

func (r *rig) sessions(labels map[string]string) []*v1.Session {
	r.t.Helper()
	all, err := client.Collect(r.ListSessions(r.ctx, &v1.ListSessionsRequest{Labels: labels}))
	require.NoError(r.t, err)
	return all
}

func (r *rig) awaitReadyNode() {
	r.t.Helper()
	since := time.Now()
	r.eventually(func(c *assert.CollectT) {
		nodes, err := client.Collect(r.ListNodes(r.ctx, nil))
		require.NoError(c, err)
		require.Len(c, nodes, 1)
		assert.True(c, nodes[0].GetReady(), nodes[0].GetProblem())
		assert.True(c, nodes[0].GetReportTime().AsTime().After(since))
	})
}

// refused checks an error's code, and that its message matches a pattern.
func refused(t *testing.T, err error, code codes.Code, pattern string) {
	t.Helper()
	require.Error(t, err)
	assert.Equal(t, code.String(), status.Code(err).String(), "%v", err)
	assert.Regexp(t, "(?i)"+pattern, status.Convert(err).Message())
}

// errorOf drops a call's response.
func errorOf[Response any](_ Response, err error) error { return err }
