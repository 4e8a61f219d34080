package sandbox

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

// lastReadingKept bounds what waits for a scheduler, which remembers a sandbox for twice as long.
const lastReadingKept = time.Hour

// sinceBoot is a clock that nobody sets, and that outlasts the node's process as a sandbox does.
func sinceBoot() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	return time.Duration(now.Nano())
}

// startMeter leaves out the time in the pool. It needs s.mu, and the record to be saved.
func (s *Sandbox) startMeter() {
	cpu, _ := s.activity.cpu.read()
	s.record.BindUptime, s.record.BindCpu = durationpb.New(sinceBoot()), durationpb.New(cpu)
}

// Reading is what the sandbox has used for its session. It is nil if it has none, or has ended.
func (s *Sandbox) Reading() *nodev1.Reading {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.read()
}

func (s *Sandbox) read() *nodev1.Reading {
	if s.meterStopped || s.record.GetSandbox().GetRef() == nil || s.record.GetSandbox().GetState() == ended {
		return nil
	}
	cpu, err := s.activity.cpu.read()
	if err != nil {
		return nil
	}
	// An older build has bound it.
	if s.record.GetBindUptime() == nil {
		s.startMeter()
		s.tolerate("record its meter", s.save())
	}
	return &nodev1.Reading{
		Ref: s.record.GetSandbox().GetRef(), MemoryBytes: s.MemoryBytes(),
		Cpu: durationpb.New(cpu - s.record.GetBindCpu().AsDuration()), Held: durationpb.New(sinceBoot() - s.record.GetBindUptime().AsDuration()),
	}
}

// stopMeter must come before the sandbox's control group goes.
func (s *Sandbox) stopMeter() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if reading := s.read(); reading != nil {
		reading.Last, s.meterStopped = true, true
		s.host.LastReadings.add(reading)
	}
}

// LastReadings holds the readings of sandboxes that have ended, until a scheduler has them.
type LastReadings struct {
	mu      sync.Mutex
	waiting []lastReading
}

type lastReading struct {
	*nodev1.Reading
	taken time.Time
}

func (l *LastReadings) add(reading *nodev1.Reading) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting = append(l.waiting, lastReading{reading, time.Now()})
}

// Deliver sends up to most of them, and forgets those unless that fails. It has one caller.
func (l *LastReadings) Deliver(most int, send func([]*nodev1.Reading) error) error {
	l.mu.Lock()
	l.waiting = slices.DeleteFunc(l.waiting, func(one lastReading) bool { return time.Since(one.taken) > lastReadingKept })
	readings := make([]*nodev1.Reading, min(most, len(l.waiting)))
	for i := range readings {
		readings[i] = l.waiting[i].Reading
	}
	l.mu.Unlock()
	if err := send(readings); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting = slices.Delete(l.waiting, 0, len(readings))
	return nil
}
