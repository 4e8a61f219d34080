package sandbox

import "time"

const (
	// idleShare of one processor is what a guest may use and still be idle.
	idleShare = 0.05
	// burst is how much more it may use now and then, to poll for instance.
	burst = 500 * time.Millisecond
	// minSpan is the shortest time that is judged.
	minSpan = 500 * time.Millisecond
)

// cpuMeter tells work from a guest's idle noise, as a leaky bucket: processor time
// pours in, idleShare leaks out, and what overflows is work. It is sampled when
// somebody asks. The node's own calls and snapshots are left out, with the time
// that they take.
type cpuMeter struct {
	read func() (time.Duration, error)
	// total is what read said at readAt.
	total  time.Duration
	readAt time.Time
	// excuses counts the node's own doings in progress.
	excuses int
	// used and span have yet to be judged.
	used, span time.Duration
	level      time.Duration

	// cpus is how many were busy in the span that was last judged.
	cpus float64
	// working is the verdict, as of judged. It was last true at worked.
	working        bool
	judged, worked time.Time
}

// excuse leaves out what happens until resume.
func (m *cpuMeter) excuse() {
	m.collect()
	m.excuses++
}

func (m *cpuMeter) resume() {
	m.collect()
	m.excuses--
}

// expectWork fills the bucket, so that work which follows a call counts from its start.
func (m *cpuMeter) expectWork() { m.level = burst }

func (m *cpuMeter) sample() {
	if m.span+time.Since(m.readAt) >= minSpan {
		m.collect()
	}
}

func (m *cpuMeter) collect() {
	now := time.Now()
	total, err := m.read()
	span := now.Sub(m.readAt)
	if err != nil {
		// What cannot be measured is not put to sleep.
		m.working, m.judged, m.worked = true, now, now
		return
	}
	if m.excuses == 0 && !m.readAt.IsZero() {
		m.used, m.span = m.used+total-m.total, m.span+span
	}
	if m.total, m.readAt = total, now; m.span < minSpan {
		return
	}
	level := m.level + m.used - time.Duration(idleShare*float64(m.span))
	m.cpus = float64(m.used) / float64(m.span)
	m.level, m.used, m.span = min(max(level, 0), burst), 0, 0
	if m.working, m.judged = level > burst, now; m.working {
		m.worked = now
	}
}
