package sandbox

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// maxReadingAge limits how long a final reading waits for a scheduler. A scheduler remembers
// a sandbox for twice as long, so it does not count a late reading twice.
const maxReadingAge = time.Hour

// monotonicNow reads a clock that cannot be set and that continues across restarts of the service.
func monotonicNow() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	return time.Duration(now.Nano())
}

// startMeteringLocked sets the point from which usage counts, which excludes time in the warm pool.
func (s *Sandbox) startMeteringLocked() {
	cpu, _ := s.host.Cgroups.CPUTime(s.id)
	s.record.BindUptime, s.record.BindCpu = durationpb.New(monotonicNow()), durationpb.New(cpu)
}

// Reading returns the sandbox's usage since Bind. It is nil before Bind and after the sandbox ends.
func (s *Sandbox) Reading() *nodev1.Reading {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.readingLocked()
}

func (s *Sandbox) readingLocked() *nodev1.Reading {
	if s.finalReadingTaken || s.record.GetSandbox().GetRef() == nil || s.record.GetSandbox().GetState() == ended {
		return nil
	}
	cpu, err := s.host.Cgroups.CPUTime(s.id)
	if err != nil {
		return nil
	}
	return &nodev1.Reading{
		Ref:         s.record.GetSandbox().GetRef(),
		MemoryBytes: s.Size().GetMemoryBytes(),
		Cpu:         durationpb.New(cpu - s.record.GetBindCpu().AsDuration()),
		Held:        durationpb.New(monotonicNow() - s.record.GetBindUptime().AsDuration()),
	}
}

// takeFinalReading must be called before the sandbox's control group is removed.
func (s *Sandbox) takeFinalReading() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if reading := s.readingLocked(); reading != nil {
		reading.Last, s.finalReadingTaken = true, true
		s.host.FinalReadings.add(reading)
	}
}

// ReadingQueue holds the readings of sandboxes that have ended, until a scheduler has them.
type ReadingQueue struct {
	mu     sync.Mutex
	queued []queuedReading
}

type queuedReading struct {
	*nodev1.Reading
	taken time.Time
}

func (q *ReadingQueue) add(reading *nodev1.Reading) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queued = append(q.queued, queuedReading{reading, time.Now()})
}

// Deliver passes up to limit readings to send, and removes them if send succeeds. It must
// not be called concurrently.
func (q *ReadingQueue) Deliver(limit int, send func([]*nodev1.Reading) error) error {
	q.mu.Lock()
	q.queued = slices.DeleteFunc(q.queued, func(r queuedReading) bool { return time.Since(r.taken) > maxReadingAge })
	readings := make([]*nodev1.Reading, min(limit, len(q.queued)))
	for i := range readings {
		readings[i] = q.queued[i].Reading
	}
	q.mu.Unlock()
	if err := send(readings); err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queued = slices.Delete(q.queued, 0, len(readings))
	return nil
}
