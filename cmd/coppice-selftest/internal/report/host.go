package report

import (
	"cmp"
	"os"
	"regexp"
	"runtime"
	"slices"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const unknown = "unknown"

// Host describes the machine. It leaves out the machine's name and addresses, since reports are
// made public.
type Host struct {
	System       string `json:"system"`
	Architecture string `json:"architecture"`
	Kernel       string `json:"kernel"`
	Processor    string `json:"processor"`
	CPUs         int    `json:"cpus"`
	// Virtual says that the processor reports a hypervisor, which only x86 does.
	Virtual       bool   `json:"virtual"`
	MemoryBytes   uint64 `json:"memory_bytes"`
	CgroupVersion int    `json:"cgroup_version"`
	// Load is the load average of the minute before the self-test.
	Load float64 `json:"load"`
}

var prettyName = regexp.MustCompile(`(?m)^PRETTY_NAME="?([^"\n]+)`)

// ThisHost describes as much of this machine as it can read.
func ThisHost() Host {
	h := Host{System: unknown, Architecture: runtime.GOARCH, Kernel: unknown, Processor: unknown, CPUs: runtime.NumCPU(), CgroupVersion: 1}
	release, _ := os.ReadFile("/etc/os-release")
	if name := prettyName.FindSubmatch(release); name != nil {
		h.System = string(name[1])
	}
	var names unix.Utsname
	if unix.Uname(&names) == nil {
		h.Kernel = unix.ByteSliceToString(names.Release[:])
	}
	var system unix.Sysinfo_t
	if unix.Sysinfo(&system) == nil {
		h.MemoryBytes = system.Totalram * uint64(system.Unit)
		h.Load = float64(system.Loads[0]*100>>unix.SI_LOAD_SHIFT) / 100
	}
	var cgroups unix.Statfs_t
	if unix.Statfs("/sys/fs/cgroup", &cgroups) == nil && cgroups.Type == unix.CGROUP2_SUPER_MAGIC {
		h.CgroupVersion = 2
	}
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if cpus, _ := proc.CPUInfo(); len(cpus) > 0 {
			h.Processor, h.Virtual = cmp.Or(cpus[0].ModelName, unknown), slices.Contains(cpus[0].Flags, "hypervisor")
		}
	}
	return h
}
