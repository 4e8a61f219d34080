// Package fake simulates everything below package sandbox: the isolation driver, the guest
// daemon, btrfs, control groups, network slots and the gateway. Tests that use it need no
// root, and can make any step fail or block.
package fake

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/compat"
	"github.com/coppice/coppice/internal/config"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/driver"
	"github.com/coppice/coppice/services/node/internal/runtimes"
	"github.com/coppice/coppice/services/node/internal/sandbox"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const (
	// TemplateDigest names the template that every machine has. Its disk is blank.
	TemplateDigest = "template"
	// VolumeSize is the size of the volume, which starts out empty.
	VolumeSize = 100 * units.GiB
	// Reserve is the free space below which the volume refuses new work.
	Reserve = units.GiB
	// Timeout is how long tests wait for something that should happen at once.
	Timeout = 30 * time.Second

	diskBytes = 512 * units.KiB
)

// Size is a sandbox size whose disk is as large as the template's.
func Size() *coppicev1.Size {
	return &coppicev1.Size{Cpus: 1, MemoryBytes: 128 * units.MiB, DiskBytes: diskBytes}
}

// Op is an operation that a test can make fail or block.
type Op string

// The operations of the driver, the guest daemon, the filesystem and the rest of the host.
const (
	Prepare    Op = "Prepare"
	Start      Op = "Start"
	Pause      Op = "Pause"
	Resume     Op = "Resume"
	Checkpoint Op = "Checkpoint"
	FlushDisk  Op = "FlushDisk"
	Destroy    Op = "Destroy"

	GuestBind  Op = "GuestBind"
	GuestFlush Op = "GuestFlush"
	GuestWork  Op = "GuestWork"

	Reflink           Op = "Reflink"
	SnapshotSubvolume Op = "SnapshotSubvolume"
	DeleteSubvolume   Op = "DeleteSubvolume"

	CreateCgroup     Op = "CreateCgroup"
	CreateNetwork    Op = "CreateNetwork"
	Listen           Op = "Listen"
	ConfigureGateway Op = "ConfigureGateway"
)

// Machine is a simulated host. Its guests and files outlive the node service.
type Machine struct {
	t   *testing.T
	dir string

	// mu guards the machine and its guests.
	mu sync.Mutex
	// changed is closed and replaced whenever a guest changes.
	changed chan struct{}
	service *service
	guests  []*Guest
	// held has the ids of the control groups, network slots and so on that exist, by kind.
	held   map[string]map[string]bool
	faults map[Op][]func(context.Context) error
	free   uint64
}

// service is one run of the node service.
type service struct {
	*Machine
	killed chan struct{}
}

// NewMachine returns a machine with no sandboxes.
func NewMachine(t *testing.T) *Machine {
	m := &Machine{
		t: t, dir: t.TempDir(), changed: make(chan struct{}), free: VolumeSize,
		held: map[string]map[string]bool{}, faults: map[Op][]func(context.Context) error{},
	}
	require.NoError(t, errors.Join(os.Mkdir(m.path("volume"), 0o700), os.Mkdir(m.path("run"), 0o700), os.WriteFile(m.path("program"), nil, 0o600)))
	t.Cleanup(m.killService)
	return m
}

func (m *Machine) path(name string) string { return filepath.Join(m.dir, name) }

// NewHost starts a run of the node service. It kills the previous run, whose goroutines
// block for ever at their next call to the machine.
func (m *Machine) NewHost() *sandbox.Host {
	m.killService()
	s := &service{Machine: m, killed: make(chan struct{})}
	m.update(func() { m.service = s })

	vol, err := volume.Open(m.path("volume"), filesystem{s}, Reserve)
	require.NoError(m.t, err)
	disk := vol.Template(TemplateDigest).Disk()
	require.NoError(m.t, errors.Join(os.MkdirAll(filepath.Dir(disk), 0o700), os.WriteFile(disk, make([]byte, diskBytes), 0o600)))
	build := &isolationv1.Runtime{Files: map[string]string{"run": m.path("program")}}
	builds, err := runtimes.Open(vol.RuntimesDir(), build, config.Runtimes{})
	require.NoError(m.t, err)
	return &sandbox.Host{
		Config: config.Node{
			ID: "node", RunDir: m.path("run"), GuestPath: m.path("program"), GuestTimeout: Timeout, MaxProcesses: 64,
			CPUOvercommit: 1, MemoryOvercommit: 1, DiskOvercommit: 1, PoolSize: 1, PoolGrowth: 1, MinFreeDisk: Reserve,
		},
		Volume: vol, Runtimes: builds, Cgroups: cgroups{s}, Network: network{s}, ListenForGuest: s.listenForGuest,
		Driver: &driver.Driver{
			IsolationServiceClient: isolation{service: s}, Capabilities: &isolationv1.Capabilities{MountsDisk: true}, Name: "fake", Runtime: build,
			Host: compat.Host{Key: map[string]string{"driver": "fake"}, MountsDisk: true, Runtimes: builds.Policy},
		},
		CACertificate:  func(context.Context) ([]byte, error) { return nil, nil },
		ReportRequests: make(chan struct{}, 1),
	}
}

// killService drops what a process loses when it dies: its sockets and its calls in progress.
func (m *Machine) killService() {
	m.update(func() {
		if m.service != nil {
			close(m.service.killed)
		}
		m.service = nil
		delete(m.held, listenersKind)
		delete(m.held, channelKind)
		for _, g := range m.guests {
			g.attachment, g.changing = nil, ""
		}
	})
}

// SetFreeSpace sets the free space on the volume.
func (m *Machine) SetFreeSpace(bytes uint64) { m.update(func() { m.free = bytes }) }

// Fail makes the next calls of op return errs, one each. A nil error lets that call succeed.
func (m *Machine) Fail(op Op, errs ...error) {
	for _, err := range errs {
		m.update(func() { m.faults[op] = append(m.faults[op], func(context.Context) error { return err }) })
	}
}

// Gate holds up one call of an operation.
type Gate struct {
	t                 *testing.T
	reached, released chan struct{}
}

// Block makes the next call of op wait until the gate is released or the call is cancelled.
func (m *Machine) Block(op Op) *Gate {
	gate := &Gate{t: m.t, reached: make(chan struct{}), released: make(chan struct{})}
	m.update(func() {
		m.faults[op] = append(m.faults[op], func(ctx context.Context) error {
			close(gate.reached)
			select {
			case <-gate.released:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		})
	})
	return gate
}

// Wait returns once the call is blocked at the gate.
func (g *Gate) Wait() {
	g.t.Helper()
	select {
	case <-g.reached:
	case <-time.After(Timeout):
		g.t.Fatal("the blocked operation was never called")
	}
}

// Release lets the call continue.
func (g *Gate) Release() { close(g.released) }

// enter begins an operation, and applies the next fault that a test has queued for it.
func (s *service) enter(ctx context.Context, op Op) (err error) {
	s.blockIfKilled()
	defer s.blockIfKilled()
	fault := context.Context.Err
	s.update(func() {
		if queued := s.faults[op]; len(queued) > 0 {
			fault, s.faults[op] = queued[0], queued[1:]
		}
	})
	return fault(ctx)
}

func (s *service) blockIfKilled() {
	select {
	case <-s.killed:
		select {}
	default:
	}
}

// update runs change under the lock, and wakes the callers of await.
func (m *Machine) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
	close(m.changed)
	m.changed = make(chan struct{})
}

// await waits until condition, which runs under the lock, is true.
func (s *service) await(ctx context.Context, condition func() bool) error {
	defer s.blockIfKilled()
	for {
		s.mu.Lock()
		done, changed := condition(), s.changed
		s.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// setHeld records that a resource of a sandbox was created or freed.
func (s *service) setHeld(kind, id string, held bool) {
	s.blockIfKilled()
	s.update(func() {
		if s.held[kind] == nil {
			s.held[kind] = map[string]bool{}
		}
		if s.held[kind][id] = true; !held {
			delete(s.held[kind], id)
		}
	})
}

// Resources lists the kinds of resource that sandboxes hold, with one entry for each
// resource. It is empty if nothing has leaked.
func (m *Machine) Resources() (kinds []string) {
	for kind, dir := range map[string]string{"disk": "volume/sandboxes", "staging directory": "volume/staging", "run directory": "run"} {
		entries, err := os.ReadDir(m.path(dir))
		require.NoError(m.t, err)
		kinds = append(kinds, slices.Repeat([]string{kind}, len(entries))...)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for kind, ids := range m.held {
		kinds = append(kinds, slices.Repeat([]string{kind}, len(ids))...)
	}
	slices.Sort(kinds)
	return kinds
}

// Eventually waits for something that the node does in the background.
func Eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, Timeout, time.Millisecond, "timed out waiting until %s", what)
}

// Go runs call in the background, and returns a function that waits for its error.
func Go(call func() error) (wait func() error) {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return func() error {
		select {
		case err := <-result:
			return err
		case <-time.After(Timeout):
			panic(fmt.Sprintf("a background call has not returned after %s", Timeout))
		}
	}
}

func (m *Machine) heldIDs(kind string) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Sorted(maps.Keys(m.held[kind]))
}
