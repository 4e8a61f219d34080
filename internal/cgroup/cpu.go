package cgroup

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// cpuCounter is the open file that counts a group's CPU time. Every sandbox's counter is read all
// the time, and opening the file costs ten times as much as reading it.
type cpuCounter struct {
	file *os.File
	// prefix comes before the count on the first line.
	prefix string
	unit   time.Duration
}

// CPUTime is the CPU time that the group's processes have used so far. It reads the counter
// directly, because containerd/cgroups reports a missing version 2 group as zero usage.
func (t *Tree) CPUTime(id string) (time.Duration, error) {
	counter, err := t.cpuCounter(id)
	if err != nil {
		return 0, err
	}
	var text [64]byte
	n, err := counter.file.ReadAt(text[:], 0)
	if err != nil && !errors.Is(err, io.EOF) {
		// The group was removed, perhaps by somebody else, and may be made again.
		t.closeCPUCounter(id)
		return 0, err
	}
	line, _, _ := strings.Cut(string(text[:n]), "\n")
	count, err := strconv.ParseInt(strings.TrimPrefix(line, counter.prefix), 10, 64)
	if err != nil {
		return 0, fmt.Errorf("read %s: %w", counter.file.Name(), err)
	}
	return time.Duration(count) * counter.unit, nil
}

func (t *Tree) cpuCounter(id string) (_ cpuCounter, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if counter, ok := t.cpuCounters[id]; ok {
		return counter, nil
	}
	for _, h := range t.group(id) {
		name, counter := "cpuacct.usage", cpuCounter{unit: time.Nanosecond}
		if h.unified {
			// This file exists even if the cpu controller is not enabled.
			name, counter = "cpu.stat", cpuCounter{prefix: "usage_usec ", unit: time.Microsecond}
		} else if !h.cpuacct {
			continue
		}
		if counter.file, err = os.Open(filepath.Join(h.dir, name)); err == nil {
			t.cpuCounters[id] = counter
		}
		return counter, err
	}
	return cpuCounter{}, errors.New("no control group counts processor time: mount cpuacct or version 2")
}

func (t *Tree) closeCPUCounter(id string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if counter, ok := t.cpuCounters[id]; ok {
		_ = counter.file.Close()
		delete(t.cpuCounters, id)
	}
}
