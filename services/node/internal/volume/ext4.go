package volume

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Format creates the image's disk from a directory tree, with the same ext4 options as the base template.
func (i Image) Format(ctx context.Context, tree string, size uint64) error {
	disk, err := create(i.Disk())
	if err != nil {
		return err
	}
	if err := errors.Join(disk.Truncate(int64(size)), disk.Close()); err != nil {
		return err
	}
	args := []string{"-q", "-F", "-T", "default", "-b", "4096", "-m", "1", "-L", "coppice", "-E", "lazy_journal_init", "-d", tree}
	if size >= units.GiB {
		args = append(args, "-J", "size=64")
	}
	output, err := e2fsprogs(ctx, "mkfs.ext4", append(args, i.Disk())...)
	if bytes.Contains(output, []byte("Could not allocate")) {
		return status.Errorf(codes.InvalidArgument, "the image does not fit on a disk of %s: ask for a larger one", units.BytesSize(float64(size)))
	}
	if err != nil {
		return fmt.Errorf("mkfs.ext4: %w: %.500s", err, output)
	}
	return nil
}

// Enlarge extends the disk's file to at least size bytes, and reports whether it grew.
func (i Image) Enlarge(size uint64) (bool, error) {
	stat, err := os.Stat(i.Disk())
	if err != nil || uint64(stat.Size()) >= size {
		return false, err
	}
	return true, os.Truncate(i.Disk(), int64(size))
}

// Resize sets the size of the disk's filesystem and its file. The disk must not be mounted,
// and must never have been written by a guest's kernel.
func (i Image) Resize(ctx context.Context, size uint64) error {
	stat, err := os.Stat(i.Disk())
	if err != nil {
		return err
	}
	if _, err := i.Enlarge(size); err != nil {
		return err
	}
	// This replays the journal of a snapshot. Exit code 1 means that it made repairs.
	if output, err := e2fsprogs(ctx, "e2fsck", "-p", i.Disk()); err != nil && !exitedWith(err, 1) {
		return fmt.Errorf("e2fsck: %w: %s", err, output)
	}
	shrink, args := size < uint64(stat.Size()), []string{i.Disk(), strconv.FormatUint(size/units.KiB, 10) + "K"}
	if !shrink {
		// Without -f, resize2fs demands a full check first.
		args = append([]string{"-f"}, args...)
	}
	// After shrinking, resize2fs truncates the file too.
	output, err := e2fsprogs(ctx, "resize2fs", args...)
	if err != nil && shrink && ctx.Err() == nil {
		return status.Errorf(codes.InvalidArgument, "the template does not fit on a disk of %s: ask for more, such as %s",
			units.BytesSize(float64(size)), units.BytesSize(float64(stat.Size())))
	}
	if err != nil {
		return fmt.Errorf("resize2fs: %w: %s", err, output)
	}
	return nil
}

func exitedWith(err error, code int) bool {
	exit, ok := errors.AsType[*exec.ExitError](err)
	return ok && exit.ExitCode() == code
}

// e2fsprogs runs a program of that package. They are in /sbin, which may not be on the PATH.
func e2fsprogs(ctx context.Context, name string, args ...string) ([]byte, error) {
	path, err := exec.LookPath(name)
	if err != nil {
		path = filepath.Join("/sbin", name)
	}
	return exec.CommandContext(ctx, path, args...).CombinedOutput()
}

// CleanlyUnmounted reports whether the disk's ext4 superblock records a clean unmount and no errors.
func (i Image) CleanlyUnmounted() (bool, error) {
	// The offsets and flags are those of struct ext4_super_block.
	const (
		superblock, state, incompatibleFeatures = 1024, 0x3a, 0x60
		hasErrors, needsRecovery                = 0x2, 0x4
	)
	disk, err := os.Open(i.Disk())
	if err != nil {
		return false, err
	}
	defer disk.Close()
	var block [128]byte
	if _, err := disk.ReadAt(block[:], superblock); err != nil {
		return false, err
	}
	return binary.LittleEndian.Uint16(block[state:])&hasErrors == 0 && binary.LittleEndian.Uint32(block[incompatibleFeatures:])&needsRecovery == 0, nil
}
