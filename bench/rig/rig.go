// Package rig is what the benchmark's measurements share: a stack, its sessions, and timing.
package rig

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/grpc"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Ceiling makes the scheduler evaluate a policy for every command and lifecycle call.
const Ceiling = `package bench

command_decision := {"verdict": "deny"} if input.args[0] == "reboot" else := {"verdict": "allow"}

lifecycle_decision := {"verdict": "deny"} if input.session.labels.banned else := {"verdict": "allow"}
`

// Bench is a stack that is measured.
type Bench struct {
	*stack.Stack
	Ctx context.Context
	// Samples is the number of measurements behind each percentile.
	Samples int
	// undo holds the cleanups of the current row.
	undo []func() error
}

// StartStack starts a stack, which the next CleanUp removes.
func (b *Bench) StartStack(options stack.Options) (*Bench, error) {
	s, err := stack.Start(options)
	if err != nil {
		return nil, err
	}
	started := &Bench{Stack: s, Ctx: b.Ctx, Samples: b.Samples}
	b.Later(func() error { return errors.Join(started.CleanUp(), s.Close()) })
	_, err = s.Policies.SetCeiling(b.Ctx, &v1.SetCeilingRequest{Policy: &v1.SetCeilingRequest_Source{Source: Ceiling}})
	return started, err
}

// Later adds a cleanup, which runs when the row ends.
func (b *Bench) Later(undo func() error) { b.undo = append(b.undo, undo) }

// Last adds a cleanup that runs after all the others.
func (b *Bench) Last(undo func() error) { b.undo = slices.Insert(b.undo, 0, undo) }

// CleanUp runs the cleanups, the latest first.
func (b *Bench) CleanUp() (err error) {
	for _, undo := range slices.Backward(b.undo) {
		err = errors.Join(err, undo())
	}
	b.undo = nil
	return err
}

// Scratch makes a directory on the filesystem that holds the stack's data.
func (b *Bench) Scratch() (string, error) {
	dir, err := os.MkdirTemp(filepath.Dir(b.DataDir), "")
	b.Later(func() error {
		// runsc leaves a namespace pinned in its root.
		_ = unix.Unmount(filepath.Join(dir, "runsc", "null-netns"), unix.MNT_DETACH)
		return os.RemoveAll(dir)
	})
	return dir, err
}

// NewClient has a connection of its own.
func (b *Bench) NewClient(options ...grpc.DialOption) (*client.Client, error) {
	access, err := client.StackConfig(b.DataDir)
	if err != nil {
		return nil, err
	}
	return client.New(access, options...)
}

// WriteAndSync times writing and syncing that many bytes on the node's volume.
func (b *Bench) WriteAndSync(size int) (time.Duration, error) {
	data := make([]byte, min(size, 64*units.MiB))
	rand.Read(data)
	file, err := os.Create(b.Volume("baseline"))
	if err != nil {
		return 0, err
	}
	took, err := Timed(func() (err error) {
		for written := 0; written < size && err == nil; written += len(data) {
			_, err = file.Write(data)
		}
		return errors.Join(err, file.Sync())
	})
	return took, errors.Join(err, file.Close(), os.Remove(file.Name()))
}
