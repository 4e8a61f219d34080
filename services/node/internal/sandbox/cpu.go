package sandbox

import "time"

const (
	// idleShare is the share of one CPU that a guest may use and still count as idle.
	idleShare = 0.05
	// burst is how much extra CPU time an idle guest may use occasionally, for example to poll.
	burst = 500 * time.Millisecond
	// minWindow is the shortest period that is evaluated.
	minWindow = 500 * time.Millisecond
)

// cpuMeter distinguishes real work from the background noise of an idle guest. It is a leaky
// bucket: CPU time flows in, idleShare leaks out, and an overflow means work. It samples on
// demand, and excludes the periods of the node's own calls and snapshots.
type cpuMeter struct {
	read func() (time.Duration, error)
	// total is the value that read returned at readAt.
	total  time.Duration
	readAt time.Time
	// exclusions counts the excluded periods in progress.
	exclusions int
	// used is the CPU time in the window that has not been evaluated yet.
	used, window time.Duration
	level        time.Duration

	// cpus and busy are the results of the last evaluation.
	cpus float64
	busy bool

	evaluatedAt, lastBusy time.Time
}

// beginExclusion ignores CPU time until the matching endExclusion.
func (m *cpuMeter) beginExclusion() {
	m.collect()
	m.exclusions++
}

func (m *cpuMeter) endExclusion() {
	m.collect()
	m.exclusions--
}

// expectWork fills the bucket, so that work which follows a call counts from its start.
func (m *cpuMeter) expectWork() { m.level = burst }

func (m *cpuMeter) sample() {
	if m.window+time.Since(m.readAt) >= minWindow {
		m.collect()
	}
}

func (m *cpuMeter) collect() {
	now := time.Now()
	total, err := m.read()
	elapsed := now.Sub(m.readAt)
	if err != nil {
		// A sandbox that cannot be measured counts as busy, so it is never paused as idle.
		m.busy, m.evaluatedAt, m.lastBusy = true, now, now
		return
	}
	if m.exclusions == 0 && !m.readAt.IsZero() {
		m.used, m.window = m.used+total-m.total, m.window+elapsed
	}
	if m.total, m.readAt = total, now; m.window < minWindow {
		return
	}
	level := m.level + m.used - time.Duration(idleShare*float64(m.window))
	m.cpus = float64(m.used) / float64(m.window)
	m.level, m.used, m.window = min(max(level, 0), burst), 0, 0
	if m.busy, m.evaluatedAt = level > burst, now; m.busy {
		m.lastBusy = now
	}
}
