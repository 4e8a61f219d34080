package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

const checkpointVersion = 1

// shape is what a sandbox must have in common with the checkpoint that it restores.
type shape struct {
	Version       int               `json:"version"`
	Compatibility map[string]string `json:"compatibility"`
	CPUs          uint32            `json:"cpus"`
	MemoryBytes   uint64            `json:"memory_bytes"`
}

func newShape(installed *installation, size *isolationv1.Resources) shape {
	return shape{Version: checkpointVersion, Compatibility: installed.compatibility, CPUs: size.GetCpus(), MemoryBytes: size.GetMemoryBytes()}
}

// admit refuses a checkpoint that does not fit.
func (want shape) admit(dir string) error {
	var saved shape
	content, err := os.ReadFile(filepath.Join(dir, shapeFile))
	if err == nil {
		err = json.Unmarshal(content, &saved)
	}
	var reason string
	switch {
	case err != nil:
		reason = fmt.Sprintf("it is not a whole Firecracker checkpoint: %v", err)
	case saved.Version != want.Version:
		reason = fmt.Sprintf("it has version %d, and this driver reads version %d", saved.Version, want.Version)
	case !maps.Equal(saved.Compatibility, want.Compatibility):
		reason = fmt.Sprintf("it needs a host with %v, and this one has %v", saved.Compatibility, want.Compatibility)
	case saved.CPUs != want.CPUs || saved.MemoryBytes != want.MemoryBytes:
		reason = fmt.Sprintf("it needs exactly %d processors and %d MiB", saved.CPUs, saved.MemoryBytes>>20)
	default:
		return nil
	}
	return status.Errorf(codes.FailedPrecondition, "the checkpoint does not fit: %s", reason)
}

// supplyRestore returns what a jail must be able to read in order to restore.
// Forks map one and the same file, and so share its pages. Each is another user,
// so it is made readable to all; on the host its directory still guards it.
func supplyRestore(s sandbox, req *isolationv1.StartRequest) (map[string]string, error) {
	state, memory := filepath.Join(req.GetCheckpointDir(), stateFile), filepath.Join(req.GetCheckpointDir(), memoryFile)
	return map[string]string{jailRestoredState: state, jailRestoredMemory: memory},
		errors.Join(os.Chmod(state, 0o644), os.Chmod(memory, 0o644), os.Link(memory, s.path(baseFile)))
}

func setUpRestore(ctx context.Context, machine *vmm.Client, req *isolationv1.StartRequest) error {
	if err := machine.Load(ctx, vmm.Snapshot{State: jailRestoredState, Memory: jailRestoredMemory}, req.GetNetwork().GetDevice()); err != nil || !req.GetDiskGrown() {
		return err
	}
	return machine.RescanDisk(ctx, jailDisk)
}
