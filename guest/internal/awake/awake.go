// Package awake provides timers that exclude the time that a sandbox spends paused or suspended. No
// kernel clock does that under every driver, so a timer advances in steps, and a pause of any
// length counts as one step at most.
package awake

import (
	"sync"
	"time"
)

// A step is a hundredth of the timer's time, within these bounds.
const (
	minStep = 100 * time.Millisecond
	maxStep = 5 * time.Second
)

// Timer calls a function after an amount of running time.
type Timer struct {
	mu      sync.Mutex
	next    *time.Timer
	stopped bool
}

// AfterFunc calls f after d of running time.
func AfterFunc(d time.Duration, f func()) *Timer {
	return AfterFuncWhile(d, func() bool { return true }, f)
}

// AfterFuncWhile is like AfterFunc, but counts only the time during which counts returns true.
func AfterFuncWhile(d time.Duration, counts func() bool, f func()) *Timer {
	step := min(max(d/100, minStep), maxStep)
	t := &Timer{}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.next = time.AfterFunc(min(d, step), func() {
		t.mu.Lock()
		if counts() {
			d -= step
		}
		due := d <= 0 && !t.stopped
		if d > 0 && !t.stopped {
			t.next.Reset(min(d, step))
		}
		t.mu.Unlock()
		if due {
			f()
		}
	})
	return t
}

// Stop cancels the timer, though a call that is already due may still happen. It accepts a nil
// Timer.
func (t *Timer) Stop() {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
	t.next.Stop()
}
