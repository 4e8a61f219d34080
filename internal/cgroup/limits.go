package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// cpuPeriod is the kernel's default accounting period, in microseconds.
const cpuPeriod = 100_000

// Limits is what the processes of a group may use together. They get no swap.
type Limits struct {
	CPUs        uint32
	MemoryBytes uint64
	// Processes counts threads too.
	Processes uint32
}

type setting struct {
	controller string
	file       string
	value      any
	// optional is a file that kernels without swap accounting lack.
	optional bool
}

func (l Limits) settings(unified bool) []setting {
	quota := uint64(l.CPUs) * cpuPeriod
	if unified {
		return []setting{
			{controller: "cpu", file: "cpu.max", value: fmt.Sprint(quota, cpuPeriod)},
			{controller: "memory", file: "memory.max", value: l.MemoryBytes},
			{controller: "memory", file: "memory.swap.max", value: 0, optional: true},
			{controller: "pids", file: "pids.max", value: l.Processes},
		}
	}
	return []setting{
		{controller: "cpu", file: "cpu.cfs_quota_us", value: quota},
		// The limit on memory and swap together may never be below that on memory.
		{controller: "memory", file: "memory.memsw.limit_in_bytes", value: -1, optional: true},
		{controller: "memory", file: "memory.limit_in_bytes", value: l.MemoryBytes},
		{controller: "memory", file: "memory.memsw.limit_in_bytes", value: l.MemoryBytes, optional: true},
		{controller: "memory", file: "memory.swappiness", value: 0},
		{controller: "pids", file: "pids.max", value: l.Processes},
	}
}

func (l Limits) apply(h hierarchy, dir string) error {
	for _, s := range l.settings(h.unified) {
		if !h.has(s.controller) {
			continue
		}
		err := write(dir, s.file, fmt.Sprint(s.value))
		if err != nil && (!s.optional || !errors.Is(err, fs.ErrNotExist)) {
			return fmt.Errorf("set a limit of %v: %w", s.value, err)
		}
	}
	return nil
}

// write does not create the file, as the kernel would call a missing one forbidden.
func write(dir, name, value string) error {
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}
