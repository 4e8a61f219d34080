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

// checkpointInfo holds what a sandbox must have in common with the checkpoint that it restores.
type checkpointInfo struct {
	Version       int               `json:"version"`
	Compatibility map[string]string `json:"compatibility"`
	CPUs          uint32            `json:"cpus"`
	MemoryBytes   uint64            `json:"memory_bytes"`
}

func newCheckpointInfo(installed *installation, size *isolationv1.Resources) checkpointInfo {
	return checkpointInfo{Version: checkpointVersion, Compatibility: installed.compatibility, CPUs: size.GetCpus(), MemoryBytes: size.GetMemoryBytes()}
}

// checkMatches returns an error if the checkpoint in dir is not compatible.
func (want checkpointInfo) checkMatches(dir string) error {
	var saved checkpointInfo
	content, err := os.ReadFile(filepath.Join(dir, infoFile))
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

// restoreFiles returns the files that a jail must be able to read to restore. Forks map the same
// memory file, and so share its pages. Each runs as a different user, so the files are made
// world-readable. On the host, their directory still protects them.
func restoreFiles(s sandbox, req *isolationv1.StartRequest) (map[string]string, error) {
	state, memory := filepath.Join(req.GetCheckpointDir(), stateFile), filepath.Join(req.GetCheckpointDir(), memoryFile)
	return map[string]string{jailRestoredState: state, jailRestoredMemory: memory},
		errors.Join(os.Chmod(state, 0o644), os.Chmod(memory, 0o644), os.Link(memory, s.path(baseFile)), s.prefetch(req.GetCheckpointDir()))
}

func setUpRestore(ctx context.Context, machine *vmm.Client, req *isolationv1.StartRequest) error {
	if err := machine.Load(ctx, vmm.Snapshot{State: jailRestoredState, Memory: jailRestoredMemory}, req.GetNetwork().GetDevice()); err != nil || !req.GetDiskGrown() {
		return err
	}
	return machine.RescanDisk(ctx, jailDisk)
}
