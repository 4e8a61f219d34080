package e2e

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

var (
	modelSeeds = flag.Uint64("model.seeds", 1, "how many random sequences to hold against the model")
	modelSteps = flag.Int("model.steps", 50, "how long each is")
)

// modelState is all that the model knows of a session at one time. Its parts are never
// changed in place.
type modelState struct {
	files map[string]string
	// process is the token of the one that runs, if any.
	process string
	// undo is the files before each command that may have changed them, oldest first.
	undo []map[string]string
	// undoCut says that a deleted snapshot may have been among those.
	undoCut bool
}

func (c modelState) booted() modelState { c.process = ""; return c }

type point struct {
	modelState
	id   string
	full bool
	of   *subject
}

// subject is a real session beside its model.
type subject struct {
	session
	modelState
	points []*point
	// checkpoint is what a crash goes back to, if the disk has not changed since.
	checkpoint *point
	asleep     bool
	crashes    int
}

type model struct {
	*rig
	random   *rand.Rand
	subjects []*subject
}

func TestRandomHistoriesAgreeWithAModel(t *testing.T) {
	steps := map[string]func(*model, *subject){
		"write": (*model).write, "write again": (*model).write, "run": (*model).run, "snapshot": (*model).snapshot,
		"fork": (*model).fork, "rollback": (*model).rollback, "undo": (*model).undo, "suspend": (*model).suspend,
		"restore": (*model).wake, "crash": (*model).crash, "collect": (*model).collect,
	}
	names := slices.Sorted(maps.Keys(steps))
	t.Parallel()
	for seed := range *modelSeeds {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			m := &model{rig: shared(t), random: rand.New(rand.NewPCG(seed, 0))}
			// Disk ticks run between the steps. Full ones would make the outcome of a crash unpredictable.
			m.subjects = []*subject{{session: m.createWith(&v1.CreateSessionRequest{
				Undo: true, SnapshotSchedule: &v1.SnapshotSchedule{DiskInterval: durationpb.New(time.Second), FullInterval: durationpb.New(0)},
			})}}
			for range *modelSteps {
				name, s := pick(m, names), pick(m, m.subjects)
				t.Log(name, s.id)
				if steps[name](m, s); !s.asleep && slices.Contains(m.subjects, s) {
					s.check()
				}
			}
			for _, s := range m.subjects {
				s.check()
			}
		})
	}
}

func pick[T any](m *model, from []T) T { return from[m.random.IntN(len(from))] }

func (s *subject) check() {
	s.t.Helper()
	var want strings.Builder
	for _, name := range slices.Sorted(maps.Keys(s.files)) {
		fmt.Fprintf(&want, "%s:%s\n", name, s.files[name])
	}
	require.Equal(s.t, strings.TrimSpace(want.String()+s.process), s.sh("exec 2>/dev/null; grep -H . f?; cat </dev/tcp/127.0.0.1/7000; true"))
}

func (m *model) token() string { return fmt.Sprintf("%08x", m.random.Uint32()) }

func (m *model) write(s *subject) {
	name, content := fmt.Sprint("f", m.random.IntN(4)), m.token()
	files := map[string]string{name: content}
	for other, content := range s.files {
		if other != name {
			files[other] = content
		}
	}
	switch _, exists := s.files[name]; {
	case exists && m.random.IntN(3) == 0:
		s.sh("rm " + name)
		delete(files, name)
	case m.random.IntN(2) == 0:
		require.NoError(m.t, m.Upload(m.ctx, s.id, name, strings.NewReader(content+"\n"), client.TransferOptions{}))
	default:
		s.sh("echo " + content + " >" + name)
	}
	s.undo, s.files, s.asleep = append(slices.Clip(s.undo), s.files), files, false
}

func (m *model) run(s *subject) {
	s.sh("pkill python3; while pgrep python3; do sleep 0.01; done")
	s.process, s.asleep = m.token(), false
	s.start(&v1.Command{Args: []string{"python3", "-BS", "-c", tokenServer}, Env: map[string]string{"TOKEN": s.process}})
	s.awaitScript("cat </dev/tcp/127.0.0.1/7000")
}

// note adds a snapshot of the session's current state to the model.
func (s *subject) note(id string, full bool) *point {
	p := &point{modelState: s.modelState, id: id, full: full, of: s}
	if s.points = append(s.points, p); full {
		s.checkpoint = p
	}
	return p
}

func (s *subject) startFrom(p *point) {
	s.modelState, s.checkpoint, s.asleep = p.modelState, p, false
	if !p.full {
		s.modelState, s.checkpoint = p.booted(), nil
	}
}

func (m *model) snapshot(s *subject) {
	m.wake(s)
	kind := pick(m, []v1.SnapshotKind{disk, full})
	s.note(pick(m, []func(v1.SnapshotKind) string{s.snapshot, s.storedSnapshot})(kind), kind == full)
}

func (m *model) fork(s *subject) {
	if len(m.subjects) == 3 {
		m.remove(s)
		return
	}
	request, from := &v1.ForkSessionRequest{Session: s.id}, (*point)(nil)
	if len(s.points) > 0 && m.random.IntN(2) == 0 {
		from = pick(m, s.points)
		request.Point = &v1.ForkSessionRequest_Snapshot{Snapshot: from.id}
	}
	response, err := m.Sessions.ForkSession(m.ctx, request)
	require.NoError(m.t, err)
	if from == nil && s.asleep {
		from = s.checkpoint
	} else if from == nil {
		from = s.note(response.GetSnapshot().GetId(), true)
	}
	child := &subject{session: m.own(response.GetSessions()[0].GetId())}
	child.startFrom(from)
	child.undo, child.undoCut = nil, false
	child.check()
	m.subjects = append(m.subjects, child)
}

func (m *model) remove(s *subject) {
	s.remove()
	m.subjects = slices.DeleteFunc(m.subjects, func(other *subject) bool { return other == s })
	m.forget(s.points...)
}

func (m *model) forget(points ...*point) {
	for _, s := range m.subjects {
		if slices.Contains(points, s.checkpoint) {
			s.checkpoint = nil
		}
	}
}

// leave adds to the model the snapshot of what a rollback left behind.
func (s *subject) leave(id string) {
	if !s.asleep {
		s.note(id, true)
	}
}

func (m *model) rollback(s *subject) {
	if len(s.points) == 0 {
		return
	}
	target := pick(m, s.points)
	response := s.rollback(target.id)
	require.Equal(m.t, !target.full, response.GetProcessesRestarted())
	s.leave(response.GetUndoSnapshotId())
	s.startFrom(target)
}

func (m *model) undo(s *subject) {
	if len(s.undo) == 0 && s.undoCut {
		return
	}
	response, err := m.Sessions.UndoCommand(m.ctx, &v1.UndoCommandRequest{Session: s.id})
	if len(s.undo) == 0 {
		refused(m.t, err, codes.FailedPrecondition, "nothing to undo")
		return
	}
	require.NoError(m.t, err)
	s.leave(response.GetRedoSnapshotId())
	last := len(s.undo) - 1
	s.startFrom(&point{modelState: modelState{files: s.undo[last], undo: s.undo[:last], undoCut: s.undoCut}})
}

func (m *model) suspend(s *subject) {
	if !s.asleep {
		s.suspend()
		s.note(s.get().GetHeadSnapshotId(), true)
		s.asleep = true
	}
}

func (m *model) wake(s *subject) {
	s.restore()
	s.asleep = false
}

func (m *model) crash(s *subject) {
	if s.asleep || s.crashes == 3 {
		return
	}
	s.crashes++
	event := s.crashAndAwaitRecovery()
	if s.checkpoint == nil || s.checkpoint.id != event.GetSnapshotId() {
		s.modelState, s.checkpoint = s.booted(), nil
		return
	}
	require.True(m.t, maps.Equal(s.files, s.checkpoint.files), "the crash took files back")
	if s.startFrom(s.checkpoint); s.checkpoint.of != s {
		s.undo, s.undoCut = nil, false
	}
}

// collect deletes a snapshot to start the garbage collector. It also drops the local copies, so
// that stored snapshots must be downloaded from what the collector has kept.
func (m *model) collect(s *subject) {
	if m.wake(s); len(s.points) == 0 {
		return
	}
	doomed := pick(m, s.points)
	s.must(m.Snapshots.DeleteSnapshot(m.ctx, &v1.DeleteSnapshotRequest{Session: s.id, Snapshot: doomed.id}))
	s.points = slices.DeleteFunc(s.points, func(p *point) bool { return p == doomed })
	m.forget(doomed)
	s.undo, s.undoCut = nil, true
	for _, p := range s.points {
		p.undo, p.undoCut = nil, true
	}
	for _, one := range s.history() {
		if one.GetDurability() == v1.Durability_DURABILITY_STORED {
			require.NoError(m.t, os.RemoveAll(m.Volume("snapshots", s.id, one.GetId())))
		}
	}
}
