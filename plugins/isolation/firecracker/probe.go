package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/coppice/coppice/plugins/isolation/firecracker/vmm"

	"github.com/coppice/coppice/plugins/isolation/outlive"
)

const (
	probeID     = "probe"
	probeMemory = 256 << 20
	// bootedMessage is what a kernel without a disk prints once it has otherwise booted.
	bootedMessage = "Unable to mount root fs"
)

// probeOnce caches a successful probe until the host reboots or a file is replaced. Otherwise, a
// probe that timed out on a busy host would stop a restarted node from adopting its sandboxes.
func (d *driver) probeOnce(ctx context.Context, installed *installation, k kernel, bootDigest string) error {
	d.probing.Lock()
	defer d.probing.Unlock()
	self, err := outlive.Find(os.Getpid())
	if err != nil {
		return err
	}
	jailer, err := digestFiles(installed.jailer)
	if err != nil {
		return err
	}
	path, fingerprint := filepath.Join(d.stateDir, "probed"), fmt.Sprintln(self.BootID, installed.compatibility, jailer, bootDigest)
	if known, _ := os.ReadFile(path); string(known) == fingerprint {
		return nil
	}
	if err := d.probe(ctx, installed, k); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(fingerprint), 0o600)
}

// probe boots the kernel in a jail. Opening /dev/kvm is not enough: some hosts can create a VM but
// cannot run it.
func (d *driver) probe(ctx context.Context, installed *installation, k kernel) error {
	s := sandbox{id: probeID, dir: filepath.Join(d.stateDir, probeID)}
	defer os.RemoveAll(s.dir)
	console, err := d.consoles.open(s.id)
	if err != nil {
		return err
	}
	defer d.consoles.close(s.id)

	// The launch is not cancellable, since that could leak a process.
	firecracker, err := jail{
		sandbox: s, installed: installed, firstUID: d.settings.FirstUID, console: console,
		readable: map[string]string{jailKernel: k.path},
	}.launch(context.WithoutCancel(ctx))
	if err != nil {
		return d.withExitMessage(s, err)
	}
	limited, cancel := context.WithTimeout(ctx, d.settings.ProbeTimeout.Duration)
	defer cancel()
	err = errors.Join(bootWithoutDisk(limited, firecracker, k), firecracker.Kill(context.WithoutCancel(ctx)))
	message := d.consoles.exitMessage(s.id)
	switch {
	case strings.Contains(message, bootedMessage):
		return nil
	case limited.Err() != nil:
		return d.withExitMessage(s, fmt.Errorf("it took more than probe_timeout, which is %s", d.settings.ProbeTimeout))
	case message != "":
		return errors.New(firstLine(message))
	case err != nil:
		return err
	default:
		return errors.New("it exited without any output")
	}
}

func bootWithoutDisk(ctx context.Context, firecracker outlive.Process, k kernel) error {
	if err := awaitAPI(ctx, firecracker); err != nil {
		return err
	}
	machine := clientOf(firecracker)
	if err := machine.Configure(ctx, vmm.Machine{CPUs: 1, MemoryBytes: probeMemory, Kernel: jailKernel, BootArgs: k.args}); err != nil {
		return err
	}
	if err := machine.Run(ctx); err != nil {
		return err
	}
	return firecracker.Wait(ctx)
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(text, "\n")
	return strings.TrimSpace(line)
}
