package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
)

// checkpoint makes Firecracker update the sandbox's private memory and state files, and reflinks
// them into dir. That way, no Firecracker ever writes a file that others have mapped.
func (s sandbox) checkpoint(ctx context.Context, machine *vmm.Client, dir string) error {
	if !filepath.IsAbs(dir) {
		return status.Errorf(codes.InvalidArgument, "checkpoint_dir needs an absolute path, not %q", dir)
	}
	state, err := machine.State(ctx)
	if err != nil {
		return err
	}
	if state != vmm.Paused {
		return status.Error(codes.FailedPrecondition, "pause the sandbox before its checkpoint")
	}
	err = s.updateFiles(ctx, machine)
	for _, name := range []string{memoryFile, stateFile, infoFile} {
		if err == nil {
			err = reflink(s.path(name), filepath.Join(dir, name))
		}
	}
	if info, statErr := os.Stat(s.path(workingSetFile)); err == nil && statErr == nil && info.Size() > 0 {
		err = reflink(s.path(workingSetFile), filepath.Join(dir, workingSetFile))
	}
	// Firecracker's errors are text.
	if err != nil && strings.Contains(strings.ToLower(err.Error()), unix.ENOSPC.Error()) {
		return status.Errorf(codes.ResourceExhausted, "the data disk has no room for the checkpoint: %v", err)
	}
	return err
}

// updateFiles writes only the dirty pages. A save clears the dirty bits, so after a save that may
// have failed, the next one writes all pages.
func (s sandbox) updateFiles(ctx context.Context, machine *vmm.Client) error {
	// After a restore, start from the restored memory. After a boot, the file starts empty, as the
	// guest's memory did.
	if _, err := os.Stat(s.path(baseFile)); !errors.Is(err, fs.ErrNotExist) {
		if err := reflink(s.path(baseFile), s.path(memoryFile)); err != nil {
			return err
		}
		if err := os.Remove(s.path(baseFile)); err != nil {
			return err
		}
	}
	_, err := os.Stat(s.path(staleFile))
	onlyDirty := errors.Is(err, fs.ErrNotExist)
	if err := os.WriteFile(s.path(staleFile), nil, 0o600); err != nil {
		return err
	}
	if err := machine.Save(ctx, vmm.Snapshot{State: jailState, Memory: jailMemory}, onlyDirty); err != nil {
		return err
	}
	return errors.Join(os.Remove(s.path(staleFile)), dropCache(s.path(memoryFile)))
}

// reflink clones source into target. An existing target keeps its inode.
func reflink(source, target string) error {
	from, err := os.Open(source)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(target, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o640)
	if err != nil {
		return err
	}
	defer to.Close()
	if err := unix.IoctlFileClone(int(to.Fd()), int(from.Fd())); err != nil {
		return fmt.Errorf("reflink %s to %s: %w", source, target, err)
	}
	return to.Chmod(0o640)
}

// dropCache frees the cached pages of a file that nothing reads.
func dropCache(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return os.NewSyscallError("fadvise", unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
}
