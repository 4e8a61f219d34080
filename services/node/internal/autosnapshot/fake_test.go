package autosnapshot

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/ids"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const (
	diskEvery, fullEvery = 10 * time.Second, time.Minute
	pauseBudget          = 0.02
)

// fakeSandbox is a sandbox's settings, and the times of its snapshots.
type fakeSandbox struct {
	ref                            *nodev1.SandboxRef
	state                          nodev1.SandboxState
	diskUnchanged, memoryUnchanged bool
	diskEvery, fullEvery           time.Duration
	// takes is how long a snapshot takes. A full one pauses the sandbox for all that time.
	takes time.Duration
	// fail, if set, can make a snapshot fail.
	fail func(full bool) error

	lastPause  time.Duration
	all, fulls []time.Time
}

func (b *fakeSandbox) fullInterval() time.Duration {
	if b.fullEvery == 0 {
		return 0
	}
	return max(b.fullEvery, time.Duration(float64(b.lastPause)/pauseBudget))
}

// simulation is a Service between a fake node and a fake scheduler, on a simulated clock.
type simulation struct {
	nodev1.FleetServiceClient
	t       *testing.T
	dir     string
	service *Service
	stop    func()

	// mu is held by the test, except in sleep.
	mu                   sync.Mutex
	sandboxes            map[string]*fakeSandbox
	snapshots            map[string]*nodev1.SnapshotInfo
	infoErr, discardErr  error
	starting             uint32
	running, mostRunning int

	// reply is the scheduler. By default it records every tick.
	reply   func(snapshotIDs []string) (*nodev1.ReportTicksResponse, error)
	batches []*nodev1.ReportTicksRequest
}

// simulate runs test with count sandboxes, and passes it the first.
func simulate(t *testing.T, count int, test func(*testing.T, *simulation, *fakeSandbox)) {
	synctest.Test(t, func(t *testing.T) {
		s := &simulation{t: t, dir: t.TempDir(), sandboxes: map[string]*fakeSandbox{}, snapshots: map[string]*nodev1.SnapshotInfo{}, reply: record}
		for i := range count {
			s.sandboxes[fmt.Sprint(i)] = &fakeSandbox{
				ref:   &nodev1.SandboxRef{Organisation: "acme", SessionId: fmt.Sprint(i), Generation: 3},
				state: nodev1.SandboxState_SANDBOX_STATE_RUNNING, diskEvery: diskEvery, fullEvery: fullEvery, takes: 20 * time.Millisecond,
			}
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.start()
		defer func() { s.stop() }()
		test(t, s, s.sandboxes["0"])
	})
}

// start runs a new Service on the same outbox directory.
func (s *simulation) start() {
	service, err := newService("node", s, s.dir)
	require.NoError(s.t, err)
	ctx, cancel := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	running.Go(func() { service.Run(ctx, s) })
	s.service, s.stop = service, func() {
		cancel()
		s.unlocked(running.Wait)
	}
}

func (s *simulation) unlocked(do func()) {
	s.mu.Unlock()
	defer s.mu.Lock()
	do()
}

func (s *simulation) sleep(d time.Duration) { s.unlocked(func() { time.Sleep(d) }) }

func (s *simulation) unreported(b *fakeSandbox) (ticks []*nodev1.Tick) {
	s.unlocked(func() { ticks = s.service.Unreported(b.ref) })
	return ticks
}

func (s *simulation) outboxFiles() []os.DirEntry {
	files, err := os.ReadDir(s.dir)
	require.NoError(s.t, err)
	return files
}

func (s *simulation) list() (all []listed, starting uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range s.sandboxes {
		full := b.fullInterval()
		all = append(all, listed{keyOf(b.ref), b.state, sandbox.TickIntervals{Disk: b.diskEvery, Full: full, Stretched: full > b.fullEvery}})
	}
	return all, s.starting
}

func (s *simulation) changed(ref *nodev1.SandboxRef, full bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.sandboxes[ref.GetSessionId()]
	return b == nil || !b.diskUnchanged || (full && !b.memoryUnchanged)
}

func (s *simulation) capture(ctx context.Context, ref *nodev1.SandboxRef, id string, full bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	b := s.sandboxes[ref.GetSessionId()]
	if b == nil {
		return sandbox.ErrTickPostponed
	}
	if b.fail != nil {
		if err := b.fail(full); err != nil {
			return err
		}
	}
	info := &nodev1.SnapshotInfo{Time: timestamppb.Now()}
	if b.all = append(b.all, time.Now()); full {
		b.fulls, info.Compatibility = append(b.fulls, time.Now()), map[string]string{"driver": "fake"}
	}
	s.running++
	s.mostRunning = max(s.mostRunning, s.running)
	done := time.After(b.takes)
	s.unlocked(func() {
		select {
		case <-done:
		case <-ctx.Done():
		}
	})
	if s.running--; full {
		b.lastPause = b.takes
	}
	s.snapshots[id] = info
	return nil
}

func (s *simulation) info(_ *nodev1.SandboxRef, id string) (*nodev1.SnapshotInfo, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.snapshots[id] == nil {
		return nil, fs.ErrNotExist
	}
	return s.snapshots[id], s.infoErr
}

func (s *simulation) discard(_ *nodev1.SandboxRef, id string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.discardErr == nil {
		delete(s.snapshots, id)
	}
	return s.discardErr
}

func (s *simulation) ReportTicks(_ context.Context, req *nodev1.ReportTicksRequest, _ ...grpc.CallOption) (*nodev1.ReportTicksResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.batches = append(s.batches, req)
	return s.reply(snapshotIDs(req))
}

func snapshotIDs(batches ...*nodev1.ReportTicksRequest) (all []string) {
	for _, batch := range batches {
		for _, one := range batch.GetSandboxes() {
			for _, tick := range one.GetTicks() {
				all = append(all, ids.Tick(one.GetRef().GetSessionId(), one.GetRef().GetGeneration(), tick.GetSequence()))
			}
		}
	}
	return all
}

func record(snapshotIDs []string) (*nodev1.ReportTicksResponse, error) {
	return &nodev1.ReportTicksResponse{RecordedIds: snapshotIDs}, nil
}
