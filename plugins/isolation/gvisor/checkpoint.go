package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation"
	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

const (
	checkpointVersion = 1
	// stateFile holds all of the sentry's state but the guest's pages.
	stateFile  = "checkpoint.img"
	largeState = 8 << 20
	// releaseTime is how long the sentry may take to free the memory that a large save used.
	releaseTime = 15 * time.Second
)

// imageFiles are the files that the sentry writes, in the order in which it takes them. A checkpoint
// also holds its checkpointInfo, and the guest daemon's binary, which a restore opens again.
var imageFiles = []string{stateFile, "pages_meta.img", "pages.img"}

// checkpointInfo holds what a sandbox must have in common with the checkpoint that it restores.
type checkpointInfo struct {
	Version       int               `json:"version"`
	Compatibility map[string]string `json:"compatibility"`
	CPUs          uint32            `json:"cpus"`
	MemoryBytes   uint64            `json:"memory_bytes"`
	// Socket is the name that the guest daemon dials.
	Socket string `json:"socket"`
}

func newCheckpointInfo(installed *installation, req *isolationv1.StartRequest) checkpointInfo {
	return checkpointInfo{
		Version:       checkpointVersion,
		Compatibility: installed.compatibility,
		CPUs:          req.GetResources().GetCpus(),
		MemoryBytes:   req.GetResources().GetMemoryBytes(),
		Socket:        filepath.Base(req.GetChannelPath()),
	}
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
		reason = fmt.Sprintf("it is not a whole gVisor checkpoint: %v", err)
	case saved.Version != want.Version:
		reason = fmt.Sprintf("it has version %d, and this driver reads version %d", saved.Version, want.Version)
	case !maps.Equal(saved.Compatibility, want.Compatibility):
		reason = fmt.Sprintf("it needs a host with %v, and this one has %v", saved.Compatibility, want.Compatibility)
	case saved.CPUs != want.CPUs || saved.MemoryBytes != want.MemoryBytes:
		reason = fmt.Sprintf("it needs exactly %d processors and %d MiB", saved.CPUs, saved.MemoryBytes>>20)
	case saved.Socket != want.Socket:
		reason = fmt.Sprintf("it needs a channel socket named %q", saved.Socket)
	default:
		return nil
	}
	return status.Errorf(codes.FailedPrecondition, "the checkpoint does not fit: %s", reason)
}

func (d *driver) checkpoint(ctx context.Context, s sandbox, held lock, dir string) error {
	if !filepath.IsAbs(dir) {
		return status.Errorf(codes.InvalidArgument, "checkpoint_dir needs an absolute path, not %q", dir)
	}
	paused, err := s.paused()
	if err != nil {
		return err
	}
	if !paused {
		return status.Error(codes.FailedPrecondition, "pause the sandbox before its checkpoint")
	}
	sentry, err := s.sentry()
	if err != nil {
		return err
	}
	table := descriptorTable{sentry}
	if err := d.checkDeletedFiles(ctx, s, table); err != nil {
		return err
	}
	var runtimeDir string
	if _, err := outlive.Load(s.path(runtimeFile), &runtimeDir); err != nil {
		return err
	}
	installed, err := d.runsc.find(runtimeDir)
	if err != nil {
		return err
	}
	// An interrupted call may have left files, which the sentry may still be writing.
	for _, name := range append([]string{infoFile, guestFile}, imageFiles...) {
		if err := os.Remove(filepath.Join(dir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}

	saved := isolation.Step(ctx, "save memory")
	// Take the connection first: making one also changes the limit on descriptors.
	err = d.controls.use(ctx, s, func(conn *control) error {
		return table.withReserve(func() error { return installed.save(ctx, s, held, conn, dir) })
	})
	if saved(); err != nil {
		return checkpointFailure(err)
	}
	if state, err := os.Stat(filepath.Join(dir, stateFile)); err == nil && state.Size() > largeState {
		d.releaseMemory(ctx, s)
	}
	if _, err := s.flushDisk(false); err != nil {
		return err
	}
	info, err := os.ReadFile(s.path(infoFile))
	err = errors.Join(err,
		os.Link(s.path(guestFile), filepath.Join(dir, guestFile)),
		os.WriteFile(filepath.Join(dir, infoFile), info, 0o640),
	)
	for _, name := range append([]string{infoFile}, imageFiles...) {
		err = errors.Join(err, os.Chmod(filepath.Join(dir, name), 0o640))
	}
	return err
}

// save has the sentry write the imageFiles. It adds a pause of its own and undoes only that one, so
// the sandbox stays paused. The state engine is "graph", because the other needs 17 times a deleted
// file's size in memory, and three times as much for a socket.
func (i *installation) save(ctx context.Context, s sandbox, held lock, conn *control, dir string) error {
	if i.version != knownVersion {
		output, err := i.command(ctx, s, held, "checkpoint", "--image-path="+dir, "--leave-running", "--compression=none",
			"--exclude-committed-zero-pages=true", "--state-engine=graph").CombinedOutput()
		if err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
		return nil
	}
	var files []int
	for _, name := range imageFiles {
		file, err := os.OpenFile(filepath.Join(dir, name), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o640)
		if err != nil {
			return err
		}
		defer file.Close()
		files = append(files, int(file.Fd()))
	}
	return conn.save(files)
}

// releaseMemory makes the sentry free the memory that a save used, which is several times the
// state's size and would otherwise stay in use for minutes. It records when that should be done.
func (d *driver) releaseMemory(ctx context.Context, s sandbox) {
	// The checkpoint is good whether or not this works.
	if d.controls.use(ctx, s, (*control).collectGarbage) == nil {
		_ = outlive.Save(s.path(releaseFile), time.Now().Add(releaseTime))
	}
}

// unsaveableFile matches the sentry's errors about a deleted file that is neither a regular file
// nor a directory. The path is quoted, and lacks its first slash.
var unsaveableFile = regexp.MustCompile(`gofer\.dentry\("((?:[^"\\]|\\.)*)"\)\.(?:beforeSave|prepareSaveDead)`)

// checkpointFailure explains the failures that a user can do something about.
func checkpointFailure(err error) error {
	cause, _, _ := strings.Cut(excerpt([]byte(err.Error())), "\ngoroutine ")
	switch file := unsaveableFile.FindStringSubmatch(cause); {
	case file != nil:
		return status.Errorf(codes.FailedPrecondition,
			`gVisor cannot save the deleted named pipe, socket, symbolic link or device "/%s": end the process that has it open`, file[1])
	case strings.Contains(cause, "no space left on device"):
		return status.Errorf(codes.ResourceExhausted, "the data disk has no room for the checkpoint: %s", cause)
	default:
		return status.Errorf(codes.Internal, "gVisor could not save the memory: %s", cause)
	}
}
