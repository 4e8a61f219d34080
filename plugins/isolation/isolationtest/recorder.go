package isolationtest

import (
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"strings"
	"sync"

	"github.com/coppice/coppice/internal/testbed"
)

// recorder takes the place of testing.T, and keeps failures as errors.
type recorder struct {
	mu       sync.Mutex
	failures []error
	cleanups []func()
}

// record runs a test and then its cleanups, the latest first, and returns what failed.
func record(test func(testbed.T)) error {
	r := &recorder{}
	for step := func() { test(r) }; step != nil; step = r.nextCleanup() {
		// FailNow ends the goroutine.
		var running sync.WaitGroup
		running.Go(step)
		running.Wait()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return errors.Join(r.failures...)
}

func (r *recorder) nextCleanup() (cleanup func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if last := len(r.cleanups) - 1; last >= 0 {
		cleanup, r.cleanups = r.cleanups[last], r.cleanups[:last]
	}
	return cleanup
}

func (r *recorder) Cleanup(cleanup func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cleanups = append(r.cleanups, cleanup)
}

func (r *recorder) Errorf(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures = append(r.failures, errors.New(condense(fmt.Sprintf(format, args...))))
}

func (*recorder) FailNow() { runtime.Goexit() }

func (*recorder) Helper() {}

var (
	// testifyLayout matches the labelled columns of testify's messages.
	testifyLayout = regexp.MustCompile(`(?s)Error Trace:(.*?)\n\s*Error:(.*)`)
	suiteLine     = regexp.MustCompile(`isolationtest/(\w+_(?:cases|test)\.go:\d+)`)
)

// condense puts a failure on one line, with the line of the case in place of the stack trace.
func condense(message string) string {
	if parts := testifyLayout.FindStringSubmatch(message); parts != nil {
		message = strings.Replace(parts[2], "Received unexpected error:", "", 1)
		if place := suiteLine.FindStringSubmatch(parts[1]); place != nil {
			message = place[1] + ": " + message
		}
	}
	return strings.Join(strings.Fields(message), " ")
}
