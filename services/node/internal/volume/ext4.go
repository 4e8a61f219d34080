package volume

import (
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

	"github.com/coppice/coppice/services/node/internal/ext4"
)

// Format creates the image's disk, with the same ext4 options as the base template, and has fill
// add its files.
func (i Image) Format(ctx context.Context, size uint64, fill func(*ext4.Writer) error) error {
	disk, err := create(i.Disk())
	if err != nil {
		return err
	}
	if err := errors.Join(disk.Truncate(int64(size)), disk.Close()); err != nil {
		return err
	}
	args := append([]string{"-q", "-F", "-T", "default", "-m", "1", "-L", "coppice", "-E", "lazy_journal_init"}, ext4.MkfsOptions...)
	if size >= units.GiB {
		args = append(args, "-J", "size=64")
	}
	if output, err := e2fsprogs(ctx, "mkfs.ext4", append(args, i.Disk())...); err != nil {
		return fmt.Errorf("mkfs.ext4: %w: %.500s", err, output)
	}
	switch err := i.fill(fill); {
	case errors.Is(err, ext4.ErrFull):
		return status.Errorf(codes.InvalidArgument, "the image does not fit on a disk of %s: ask for a larger one", units.BytesSize(float64(size)))
	case errors.Is(err, ext4.ErrInvalid):
		return status.Errorf(codes.InvalidArgument, "the image cannot be unpacked: %v", err)
	case err != nil:
		return err
	}
	// The host's kernel will mount this disk, so a fault in the writer must stop here.
	if output, err := e2fsprogs(ctx, "e2fsck", "-f", "-n", i.Disk()); err != nil {
		return fmt.Errorf("the new disk is not sound: e2fsck: %w: %.500s", err, output)
	}
	return nil
}

func (i Image) fill(fill func(*ext4.Writer) error) error {
	disk, err := os.OpenFile(i.Disk(), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer disk.Close()
	w, err := ext4.NewWriter(disk)
	if err == nil {
		err = fill(w)
	}
	if err != nil {
		return err
	}
	return w.Close()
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
