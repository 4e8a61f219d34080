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
	// bootedWords is what a kernel without a disk says once it has done all else.
	bootedWords = "Unable to mount root fs"
)

// probeOnce remembers a success until the host restarts or anything is replaced.
// So a busy host cannot keep a restarted node from its sandboxes.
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
	path, proof := filepath.Join(d.stateDir, "probed"), fmt.Sprintln(self.BootID, installed.compatibility, jailer, bootDigest)
	if known, _ := os.ReadFile(path); string(known) == proof {
		return nil
	}
	if err := d.probe(ctx, installed, k); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(proof), 0o600)
}

// probe boots the kernel in a jail. That /dev/kvm opens proves nothing: some
// kinds create a machine and then cannot run it.
func (d *driver) probe(ctx context.Context, installed *installation, k kernel) error {
	s := sandbox{id: probeID, dir: filepath.Join(d.stateDir, probeID)}
	defer os.RemoveAll(s.dir)
	console, err := d.consoles.open(s.id)
	if err != nil {
		return err
	}
	defer d.consoles.close(s.id)

	// The launch is not cut short, since it would leave a process that nobody knows.
	firecracker, err := jail{
		sandbox: s, installed: installed, firstUID: d.settings.FirstUID, console: console,
		readable: map[string]string{jailKernel: k.path},
	}.launch(context.WithoutCancel(ctx))
	if err != nil {
		return d.withLastWords(s, err)
	}
	limited, cancel := context.WithTimeout(ctx, d.settings.ProbeTimeout.Duration)
	defer cancel()
	err = errors.Join(bootBare(limited, firecracker, k), firecracker.Kill(context.WithoutCancel(ctx)))
	words := d.consoles.lastWords(s.id)
	switch {
	case strings.Contains(words, bootedWords):
		return nil
	case limited.Err() != nil:
		return d.withLastWords(s, fmt.Errorf("it took more than probe_timeout, which is %s", d.settings.ProbeTimeout))
	case words != "":
		return errors.New(firstLine(words))
	case err != nil:
		return err
	default:
		return errors.New("it ended without a word")
	}
}

func bootBare(ctx context.Context, firecracker outlive.Process, k kernel) error {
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
