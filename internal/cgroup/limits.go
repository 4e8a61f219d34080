package cgroup

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/containerd/cgroups/v3/cgroup2"
	"github.com/opencontainers/runtime-spec/specs-go"
)

const (
	// cpuPeriod is the kernel's default accounting period, in microseconds.
	cpuPeriod = 100_000
	// v1Self is the path that makes a cgroup1 controller work on its root directory. The library
	// appends the controller's name to the root, but a hierarchy can be mounted under any name.
	v1Self = ".."
)

// Limits is what the processes of a group may use together. They get no swap.
type Limits struct {
	CPUs        uint32
	MemoryBytes uint64
	// Processes counts threads too.
	Processes uint32
}

// setLimits applies the limits that belong to the hierarchy's controllers.
func (h hierarchy) setLimits(l Limits) error {
	var resources, noSwapLimit specs.LinuxResources
	if h.has("cpu") {
		resources.CPU = &specs.LinuxCPU{Quota: new(int64(l.CPUs) * cpuPeriod), Period: new(uint64(cpuPeriod))}
	}
	if h.has("pids") {
		resources.Pids = &specs.LinuxPids{Limit: new(int64(l.Processes))}
	}
	if h.has("memory") {
		resources.Memory = &specs.LinuxMemory{Limit: new(int64(l.MemoryBytes)), Swappiness: new(uint64(0))}
		// Swap limits memory and swap together. Kernels without swap accounting lack its file.
		if h.hasFile("memory.swap.max") || h.hasFile("memory.memsw.limit_in_bytes") {
			resources.Memory.Swap = resources.Memory.Limit
			noSwapLimit.Memory = &specs.LinuxMemory{Swap: new(int64(-1))}
		}
	}
	if h.unified {
		return h.v2().Update(cgroup2.ToResources(&resources))
	}
	return errors.Join(
		// Lift the limit on memory and swap first, because it may never be below the limit on memory.
		cgroup1.NewMemory(h.dir).Update(v1Self, &noSwapLimit),
		cgroup1.NewCpu(h.dir).Update(v1Self, &resources),
		cgroup1.NewMemory(h.dir).Update(v1Self, &resources),
		cgroup1.NewPids(h.dir).Update(v1Self, &resources),
	)
}

func (h hierarchy) hasFile(name string) bool {
	_, err := os.Stat(filepath.Join(h.dir, name))
	return !errors.Is(err, fs.ErrNotExist)
}

func (h hierarchy) v2() *cgroup2.Manager {
	manager, _ := cgroup2.Load("/", cgroup2.WithMountpoint(h.dir)) // It fails only for a malformed path.
	return manager
}
