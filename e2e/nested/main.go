// Command nested runs a command as root in an emulated machine whose KVM works,
// and which has only version 2 of control groups. The machine has this host's /usr, /etc and
// other named folders to read, copies of the paths that are named, the COPPICE_TEST_ variables, and no
// network. This program is also its init, so it must be linked statically.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/plugins/isolation/firecracker/initrd"
)

// job is what the machine runs.
type job struct {
	Args, Env []string
	// Shared are the host's directories that it mounts read-only. Each has its index as its tag.
	Shared  []string
	Systemd bool
	// VerdictPort is the serial port on which the machine says how the job went.
	VerdictPort string
}

const (
	jobFile = "job.json"
	passed  = "passed"
)

var systemDirs = []string{"/usr", "/etc"}

type machine struct {
	hardware
	qemu, kernelDir string
	// system, init and base are the root filesystem that is shared, this program and the base
	// template, for the machine's architecture.
	system, init, base string
	copies             []string
	variants           bool
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("nested: ")
	if os.Getpid() == 1 {
		runAsInit()
		return
	}
	if os.Args[0] == ownCopy {
		runAsService()
		return
	}
	var m machine
	flag.StringVar(&m.qemu, "qemu", "", "the program that `scripts/unpack-debian qemu` made")
	flag.StringVar(&m.kernelDir, "kernel", "", "a folder that `scripts/unpack-debian host-kernel` made")
	architecture := flag.String("arch", arch.AMD64, "the machine's architecture; for another than this host's, also give -system and -base")
	flag.StringVar(&m.system, "system", "/", "the root filesystem whose /usr and /etc the machine has")
	flag.StringVar(&m.init, "init", "", "this program, as built for the machine")
	flag.StringVar(&m.base, "base", "", "the base template's image (default this host's)")
	flag.Func("copy", "a file or folder that the machine has at the same path; can be repeated", func(path string) error {
		path, err := filepath.Abs(path)
		m.copies = append(m.copies, path)
		return err
	})
	shared := slices.Clone(systemDirs)
	flag.Func("share", "a folder that the machine reads from this host, at the same path; can be repeated", func(path string) error {
		path, err := filepath.Abs(path)
		shared = append(shared, path)
		return err
	})
	flag.BoolVar(&m.variants, "variants", false, "also give the machine the files of Coppice's other templates")
	systemd := flag.Bool("systemd", false, "make this host's systemd the machine's init")
	timeout := flag.Duration("timeout", 24*time.Hour, "when to give up")
	flag.Parse()
	m.hardware = hardwares[*architecture]
	if flag.NArg() == 0 || slices.Contains([]string{m.kernelDir, m.qemu, m.init}, "") || m.serialPort == "" {
		log.Fatal("usage: scripts/emulate ARCH [-copy PATH]... [-share DIR]... [-systemd] COMMAND...")
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	ctx, cancel := context.WithTimeout(ctx, *timeout)
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool { return !strings.HasPrefix(variable, "COPPICE_TEST_") })
	err := m.run(ctx, job{Args: flag.Args(), Env: append(env, "PATH=/usr/sbin:/usr/bin", "HOME=/root"), Shared: shared, Systemd: *systemd, VerdictPort: m.serialPort + "1"})
	cancel()
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func (m machine) run(ctx context.Context, j job) error {
	// /tmp is often held in memory.
	dir, err := os.MkdirTemp("/var/tmp", "coppice-nested")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	disk, archive, verdict := filepath.Join(dir, "disk"), filepath.Join(dir, "initrd"), filepath.Join(dir, "verdict")
	if err := m.writeDisk(ctx, disk, j); err != nil {
		return err
	}
	files, err := initrd.Modules(filepath.Join(m.kernelDir, "modules"), m.modules...)
	if err != nil {
		return err
	}
	if err := initrd.Write(archive, m.init, files, nil); err != nil {
		return err
	}

	args := append(strings.Fields(m.qemuArgs+" "+qemuArgs),
		"-serial", "stdio", "-serial", "file:"+verdict,
		"-kernel", filepath.Join(m.kernelDir, "vmlinux"), "-initrd", archive, "-append", "console="+m.serialPort+"0 "+kernelArgs,
		"-drive", "format=raw,if=virtio,cache=unsafe,file="+disk)
	for i, path := range j.Shared {
		if slices.Contains(systemDirs, path) {
			path = filepath.Join(m.system, path)
		}
		args = append(args, "-virtfs", fmt.Sprintf("local,security_model=none,readonly=on,multidevs=remap,mount_tag=host%d,path=%s", i, strings.ReplaceAll(path, ",", ",,")))
	}
	if err := execute(ctx, "env", append([]string{slowClock, m.qemu}, args...)...); err != nil {
		return errors.Join(err, ctx.Err())
	}
	said, err := os.ReadFile(verdict)
	if text := strings.TrimSpace(string(said)); err == nil && text != passed {
		return fmt.Errorf("the command did not pass: %s", cmp.Or(text, "the machine crashed"))
	}
	return err
}

// buildTemplates returns the files of templates, which the machine could not build without a network.
func (m machine) buildTemplates(ctx context.Context) ([]string, error) {
	if m.base != "" {
		return nil, nil
	}
	base, err := baseimage.Ensure(ctx, baseimage.CacheDir, os.Stderr)
	paths := []string{base}
	for _, name := range baseimage.Variants() {
		if err == nil && m.variants {
			var layer string
			_, layer, err = baseimage.EnsureVariant(ctx, baseimage.CacheDir, name, os.Stderr)
			paths = append(paths, layer)
		}
	}
	return paths, err
}

// writeDisk makes the machine's root.
func (m machine) writeDisk(ctx context.Context, disk string, j job) error {
	templates, err := m.buildTemplates(ctx)
	if err != nil {
		return err
	}
	tree := disk + ".tree"
	defer os.RemoveAll(tree)
	encoded, err := json.Marshal(j)
	err = errors.Join(err, os.Mkdir(tree, 0o755), os.WriteFile(filepath.Join(tree, jobFile), encoded, 0o600))
	if err != nil {
		return err
	}
	if err := execute(ctx, "cp", slices.Concat([]string{"-RL", "--parents"}, templates, m.copies, []string{tree})...); err != nil {
		return err
	}
	if m.base != "" {
		if err := execute(ctx, "install", "-D", m.base, filepath.Join(tree, baseimage.Path(baseimage.CacheDir))); err != nil {
			return err
		}
	}
	// Services run as users of their own, also from a checkout in a private home.
	if err := execute(ctx, "chmod", "-R", "a+rX", tree); err != nil {
		return err
	}
	if err := os.WriteFile(disk, nil, 0o600); err != nil {
		return err
	}
	return execute(ctx, "mkfs.ext4", "-q", "-O", "^has_journal", "-T", "largefile", "-d", tree, disk, "100G")
}

func execute(ctx context.Context, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w", program, err)
	}
	return nil
}
