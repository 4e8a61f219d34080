package process

import (
	"cmp"
	"context"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/guest/internal/cgroup"
	"github.com/coppice/coppice/guest/internal/fault"
	"github.com/coppice/coppice/guest/internal/stream"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxLive is how many commands may have processes at once.
	maxLive = 1024
	// maxRemembered is how many ended commands are kept.
	maxRemembered = 4096
	// Commands larger than largeCommand are kept in full until they total maxLargeBytes. After
	// that, the oldest are truncated.
	largeCommand  = 2 << 10
	maxLargeBytes = 8 << 20
)

// Table holds all of a sandbox's commands.
type Table struct {
	streams     *stream.Pool
	groups      *cgroup.Commands
	null        *os.File
	memoryLimit atomic.Uint64
	started     chan struct{} // wakes the memory watch
	written     atomic.Uint64
	// kernelKills is set if the kernel has its own out-of-memory killer.
	kernelKills bool
	kills       killLog

	// starting serialises starts, and keeps the reaper away until the process is in mains.
	starting  sync.Mutex
	mains     map[int]*Process
	spare     *supplies
	lastOwner owner

	mu         sync.Mutex
	count      uint64
	byID       map[string]*Process
	ordered    []*Process
	live       map[*Process]bool // true once only descendants are left
	large      []largeRecord
	largeBytes int
}

type largeRecord struct {
	process *Process
	size    int
}

// NewTable returns the table, and starts reaping every child of the daemon.
func NewTable(streams *stream.Pool, groups *cgroup.Commands) (*Table, error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	t := &Table{
		streams: streams, groups: groups, null: null, started: make(chan struct{}, 1), kernelKills: kernelHasOOMKiller(),
		mains: map[int]*Process{}, byID: map[string]*Process{}, live: map[*Process]bool{},
	}
	t.restock()
	t.startReaper()
	if !t.kernelKills {
		go t.watchMemory()
	}
	return t, nil
}

// Limit bounds all commands together. Zero is no limit.
func (t *Table) Limit(memoryBytes uint64, processes uint32) error {
	t.memoryLimit.Store(memoryBytes)
	return t.groups.LimitProcesses(processes)
}

// Written returns how many bytes of output all commands have written.
func (t *Table) Written() uint64 { return t.written.Load() }

// Start starts a command, unless one with this id exists. If followed is set, its output is kept
// from the first byte for a reader that is about to attach.
func (t *Table) Start(id string, command *coppicev1.Command, defaults Defaults, followed bool) (*Process, error) {
	t.starting.Lock()
	defer t.starting.Unlock()
	t.mu.Lock()
	p, live := t.byID[id], len(t.live)
	t.mu.Unlock()
	if p != nil {
		return p, nil
	}
	if live >= maxLive {
		return nil, status.Errorf(codes.ResourceExhausted, "the session has reached its limit of %d commands: kill some, or wait for them", maxLive)
	}
	l, err := resolve(command, defaults)
	if err != nil {
		return nil, err
	}
	if p, err = t.spawn(id, l); err != nil {
		return nil, err
	}
	if p.followed = followed; followed {
		p.Output.ReserveReader()
	}
	p.follow(&t.written)
	t.mains[p.pid] = p
	t.add(p)
	select {
	case t.started <- struct{}{}:
	default:
	}
	return p, nil
}

// WarmUp runs `true` and discards its record, so that the first real command starts faster.
func (t *Table) WarmUp(ctx context.Context) {
	p, err := t.Start("", &coppicev1.Command{Args: []string{"true"}}, Defaults{}, false)
	if err != nil {
		return
	}
	select {
	case <-p.reported:
		// The sandbox may be paused next, and would then do this on its caller's time.
		t.release(p)
		t.restock()
	case <-ctx.Done():
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byID, p.id)
	t.ordered = slices.DeleteFunc(t.ordered, func(other *Process) bool { return other == p })
	p.Output.Discard(nil)
}

func (t *Table) spawn(id string, l *launch) (*Process, error) {
	t.lastOwner = ownerOf(l.user)
	time.AfterFunc(startTime, t.restock)
	if spare := t.spare; spare != nil {
		t.spare = nil
		// This fails if root has removed the spare group. Any other failure will happen again.
		if p, err := t.spawnWith(id, l, spare); err == nil {
			return p, nil
		}
	}
	fresh, err := t.makeSupplies()
	if err != nil {
		return nil, err
	}
	return t.spawnWith(id, l, fresh)
}

func (t *Table) spawnWith(id string, l *launch, supplies *supplies) (*Process, error) {
	defer supplies.close()
	files, err := openStdio(l, supplies, t.null)
	if err != nil {
		supplies.group.Remove()
		return nil, fault.Wrap(err, "open the command's input and output")
	}
	defer files.closeChildEnds()
	p := &Process{id: id, command: l.command, stdio: files, group: supplies.group, started: timestamppb.Now(), drained: make(chan struct{}), reported: make(chan struct{})}
	if p.pid, err = l.start(supplies.groupFD, files.child); err != nil {
		files.close()
		p.group.Remove()
		return nil, err
	}
	p.Input, p.Output = t.streams.NewInput(files.sink()), t.streams.NewOutput()
	return p, nil
}

// add records p, and drops or truncates old records that exceed the limits.
func (t *Table) add(p *Process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.count++
	p.number = t.count
	t.byID[p.id], t.live[p], t.ordered = p, false, append(t.ordered, p)

	for i := 0; i < len(t.ordered)-maxRemembered; {
		old := t.ordered[i]
		if _, live := t.live[old]; live {
			i++
			continue
		}
		t.ordered = slices.Delete(t.ordered, i, i+1)
		delete(t.byID, old.id)
		old.Output.Discard(nil)
	}

	if size := proto.Size(p.command); size > largeCommand {
		t.large, t.largeBytes = append(t.large, largeRecord{p, size}), t.largeBytes+size
	}
	for t.largeBytes > maxLargeBytes {
		t.large[0].process.truncateCommand()
		t.large, t.largeBytes = t.large[1:], t.largeBytes-t.large[0].size
	}
}

// Get returns a command that is running or still remembered.
func (t *Table) Get(id string) (*Process, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p, ok := t.byID[id]; ok {
		return p, nil
	}
	return nil, status.Errorf(codes.NotFound, "there is no process %.200q in the session: list its processes to see their ids", id)
}

// After returns the processes that were started after the one with this number.
func (t *Table) After(number uint64) []*Process {
	t.mu.Lock()
	defer t.mu.Unlock()
	i, _ := slices.BinarySearchFunc(t.ordered, number+1, func(p *Process, n uint64) int { return cmp.Compare(p.number, n) })
	return slices.Clone(t.ordered[i:])
}

// Number returns the command's position in the order of starts, from 1.
func (p *Process) Number() uint64 { return p.number }
