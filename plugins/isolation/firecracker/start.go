package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/plugins/isolation"
	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"
	"github.com/coppice/coppice/plugins/isolation/outlive"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func (d *driver) Start(ctx context.Context, req *isolationv1.StartRequest) (*isolationv1.StartResponse, error) {
	s, err := d.sandbox(req.GetSandboxId())
	if err != nil {
		return nil, err
	}
	if err := checkStart(req); err != nil {
		return nil, err
	}
	// The caller may have given up, and its Destroy may have arrived first.
	if err := ctx.Err(); err != nil {
		return nil, status.FromContextError(err).Err()
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	lock, err := s.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer lock.Close()

	firecracker, err := d.start(ctx, s, req)
	if err != nil {
		if ctx.Err() != nil {
			return nil, status.FromContextError(ctx.Err()).Err()
		}
		return nil, d.withExitMessage(s, err)
	}
	handle, err := outlive.NewHandle(s.id, handleVersion, firecracker)
	return &isolationv1.StartResponse{Handle: handle, DiskMark: s.disk().FirstMark}, err
}

func (d *driver) withExitMessage(s sandbox, err error) error {
	if message := d.consoles.exitMessage(s.id); message != "" {
		return status.Errorf(status.Code(err), "%s: %s", status.Convert(err).Message(), message)
	}
	return err
}

func checkStart(req *isolationv1.StartRequest) error {
	if cpus := req.GetResources().GetCpus(); cpus == 0 || cpus > vmm.MaxCPUs || req.GetResources().GetMemoryBytes() == 0 {
		return status.Errorf(codes.InvalidArgument, "a Firecracker sandbox needs 1 to %d processors and some memory", vmm.MaxCPUs)
	}
	return isolation.CheckStart(req)
}

// start records the process before the guest runs. After that the disk may have changed, so a retry
// must take over that attempt or fail.
func (d *driver) start(ctx context.Context, s sandbox, req *isolationv1.StartRequest) (outlive.Process, error) {
	var firecracker outlive.Process
	found, err := outlive.Load(s.path(processFile), &firecracker)
	if !found && err == nil {
		if firecracker, err = d.prepare(ctx, s, req); err == nil {
			err = outlive.Save(s.path(processFile), firecracker)
		}
	}
	if err != nil {
		return firecracker, err
	}
	if err := clientOf(firecracker).Run(ctx); err != nil {
		return firecracker, translateError(ctx, firecracker, err)
	}
	if req.GetCheckpointDir() != "" {
		return firecracker, nil
	}
	// Free the initrd, which has been read. Removing it would free nothing while it is mounted.
	return firecracker, os.Truncate(s.path(initrdFile), 0)
}

// prepare launches and configures a Firecracker, but does not start its guest.
func (d *driver) prepare(ctx context.Context, s sandbox, req *isolationv1.StartRequest) (outlive.Process, error) {
	installed, err := d.findInstallation(req.GetRuntimeDir())
	if err != nil {
		return outlive.Process{}, status.Error(codes.FailedPrecondition, err.Error())
	}
	image, err := os.Stat(req.GetDiskPath())
	if err != nil {
		return outlive.Process{}, err
	}
	if err := s.reset(ctx); err != nil {
		return outlive.Process{}, err
	}
	j := jail{
		sandbox: s, installed: installed, firstUID: d.settings.FirstUID,
		cgroups: req.GetCgroupDirs(), network: req.GetNetwork(), channel: req.GetChannelPath(),
		writable:    map[string]string{jailDisk: req.GetDiskPath(), jailState: s.path(stateFile), jailMemory: s.path(memoryFile)},
		maxFileSize: max(image.Size(), int64(req.GetResources().GetMemoryBytes())),
	}
	info := newCheckpointInfo(installed, req.GetResources())
	inputFiles, setUp := d.bootFiles, d.setUpBoot
	if dir := req.GetCheckpointDir(); dir != "" {
		if err := info.checkMatches(dir); err != nil {
			return outlive.Process{}, err
		}
		inputFiles, setUp = restoreFiles, setUpRestore
	}
	if j.readable, err = inputFiles(s, req); err != nil {
		return outlive.Process{}, err
	}
	j.console, err = d.consoles.open(s.id)
	err = errors.Join(err,
		outlive.Save(s.path(cgroupsFile), req.GetCgroupDirs()),
		outlive.Save(s.path(infoFile), info),
		outlive.Save(s.path(diskFile), disk{Path: req.GetDiskPath(), FirstMark: diskMark(req.GetDiskPath())}),
		os.WriteFile(s.path(stateFile), nil, 0o600),
		os.WriteFile(s.path(memoryFile), nil, 0o600),
	)
	if err != nil {
		return outlive.Process{}, err
	}

	firecracker, err := j.launch(ctx)
	if err == nil {
		err = awaitAPI(ctx, firecracker)
	}
	if err != nil {
		return firecracker, fmt.Errorf("launch Firecracker: %w", err)
	}
	return firecracker, setUp(ctx, clientOf(firecracker), req)
}

// reset cleans up an attempt that was interrupted before the guest ran.
func (s sandbox) reset(ctx context.Context) error {
	if err := s.kill(ctx); err != nil {
		return err
	}
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		if entry.Name() != lockFile {
			err = errors.Join(err, os.RemoveAll(s.path(entry.Name())))
		}
	}
	return err
}
