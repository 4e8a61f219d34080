package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const poolSize = 10

// ceiling makes the scheduler evaluate a policy for every command and lifecycle call.
const ceiling = `package bench

command_decision := {"verdict": "deny"} if input.args[0] == "reboot" else := {"verdict": "allow"}

lifecycle_decision := {"verdict": "deny"} if input.session.labels.banned else := {"verdict": "allow"}
`

// bench is a stack that is measured.
type bench struct {
	*stack.Stack
	ctx context.Context
	// samples is the number of measurements behind each percentile.
	samples int
	// compiler is the session whose files the compile baseline uses.
	compiler string
	// undo holds the cleanups of the current row.
	undo []func() error
}

// start starts a stack, which the next cleanUp removes.
func (b *bench) start(options stack.Options) (*bench, error) {
	s, err := stack.Start(options)
	if err != nil {
		return nil, err
	}
	started := &bench{Stack: s, ctx: b.ctx, samples: b.samples}
	b.later(func() error { return errors.Join(started.cleanUp(), s.Close()) })
	_, err = s.Policies.SetCeiling(b.ctx, &v1.SetCeilingRequest{Policy: &v1.SetCeilingRequest_Source{Source: ceiling}})
	return started, err
}

func (b *bench) later(undo func() error) { b.undo = append(b.undo, undo) }

func (b *bench) cleanUp() (err error) {
	for _, undo := range slices.Backward(b.undo) {
		err = errors.Join(err, undo())
	}
	b.undo = nil
	return err
}

// scratch makes a directory on the filesystem that holds the stack's data.
func (b *bench) scratch() (string, error) {
	dir, err := os.MkdirTemp(filepath.Dir(b.DataDir), "")
	b.later(func() error {
		// runsc leaves a namespace pinned in its root.
		_ = unix.Unmount(filepath.Join(dir, "runsc", "null-netns"), unix.MNT_DETACH)
		return os.RemoveAll(dir)
	})
	return dir, err
}

// node asks the node itself, since its reports lag.
func (b *bench) node() (*v1.Node, error) {
	conn, err := rpc.Dial(b.Config.Node.Listen)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	now, err := nodev1.NewSandboxServiceClient(conn).GetStatus(b.ctx, &nodev1.GetStatusRequest{})
	return now.GetStatus().GetNode(), err
}

// awaitPool waits until the warm pool has refilled after all the creates so far.
func (b *bench) awaitPool() error {
	return stack.Eventually(b.ctx, time.Minute, func() error {
		node, err := b.node()
		if err == nil && int(node.GetWarmSandboxes()) < b.Config.Node.PoolSize {
			err = fmt.Errorf("the warm pool did not fill: %v", node)
		}
		return err
	})
}

func (b *bench) create(req *v1.CreateSessionRequest) (string, error) {
	response, err := b.Sessions.CreateSession(b.ctx, req)
	return response.GetSession().GetId(), err
}

// subject makes a session that stays awake, and is removed when the row ends.
func (b *bench) subject(memory uint64, schedule *v1.SnapshotSchedule) (string, error) {
	id, err := b.create(&v1.CreateSessionRequest{
		Size: &v1.Size{MemoryBytes: memory}, SnapshotSchedule: schedule, IdlePolicy: &v1.IdlePolicy{PauseAfter: durationpb.New(0)},
	})
	if err == nil {
		b.later(func() error { return b.remove(id) })
	}
	return id, err
}

func (b *bench) remove(ids ...string) (err error) {
	for _, id := range ids {
		_, failure := b.Sessions.DeleteSession(context.WithoutCancel(b.ctx), &v1.DeleteSessionRequest{Session: id})
		err = errors.Join(err, failure)
	}
	return err
}

func (b *bench) exec(id string, args ...string) error { return b.execTo(io.Discard, id, args...) }

func (b *bench) execTo(stdout io.Writer, id string, args ...string) error {
	var complaint strings.Builder
	result, err := b.Run(b.ctx, id, &v1.Command{Args: args}, client.Streams{Stdout: stdout, Stderr: &complaint})
	if code := result.Exit.GetCode(); code != 0 {
		return fmt.Errorf("%q exited with %d: %s", args, code, &complaint)
	}
	return err
}

// background starts a shell script that runs until its session is deleted.
func (b *bench) background(id, script string) (processID string, err error) {
	process, err := b.Start(b.ctx, id, &v1.Command{Args: []string{"bash", "-c", script}})
	return process.GetId(), err
}
