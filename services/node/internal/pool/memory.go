package pool

import (
	"cmp"
	"io/fs"
	"path/filepath"

	"github.com/docker/go-units"
	"github.com/prometheus/procfs"

	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const (
	// runtimeBytes is about what an idle sandbox takes beside its guest's saved memory.
	runtimeBytes = 24 * units.MiB
	// machineBytes is about what a warm virtual machine takes. It loads only the memory that it touches.
	machineBytes = 64 * units.MiB
	// By default the pool takes a tenth of the host's memory, and it always leaves a tenth available.
	defaultShare, reservedShare = 10, 10
)

// footprint estimates the memory that a warm sandbox takes.
func (p *Pool) footprint(spec sandbox.Spec) uint64 {
	if p.host.Driver.GetGuestKernel() {
		return machineBytes
	}
	bytes := uint64(runtimeBytes)
	if spec.WithMemory {
		_ = filepath.WalkDir(spec.From.Memory(), func(_ string, entry fs.DirEntry, err error) error {
			if err != nil {
				return err
			}
			info, err := entry.Info()
			if err == nil {
				bytes += uint64(info.Size())
			}
			return err
		})
	}
	return bytes
}

// hostMemory is in bytes.
type hostMemory struct{ total, available uint64 }

// readHostMemory returns zeros if it cannot tell, which leaves the pool no budget.
func readHostMemory() hostMemory {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return hostMemory{}
	}
	info, err := proc.Meminfo()
	if err != nil || info.MemTotalBytes == nil || info.MemAvailableBytes == nil {
		return hostMemory{}
	}
	return hostMemory{*info.MemTotalBytes, *info.MemAvailableBytes}
}

// budget is how much memory the pool may take, given its setting and what it holds now.
func (m hostMemory) budget(setting, held uint64) uint64 {
	usable := m.available + held
	return min(cmp.Or(setting, m.total/defaultShare), usable-min(usable, m.total/reservedShare))
}
