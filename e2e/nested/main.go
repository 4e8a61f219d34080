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

	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/plugins/isolation/firecracker/initrd"
)

// A module does not list the checksums that it needs, so those come first.
var modules = strings.Fields("crc32c_generic virtio_pci virtio_blk 9pnet_virtio 9p ext4 btrfs loop tun veth nf_tables nft_tproxy kvm_amd")

// job is what the machine runs.
type job struct {
	Args, Env []string
	// Shared are the host's directories that it mounts read-only. Each has its index as its tag.
	Shared  []string
	Systemd bool
}

const (
	jobFile = "job.json"
	passed  = "passed"
)

type machine struct {
	qemu, kernelDir string
	copies          []string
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
	flag.StringVar(&m.qemu, "qemu", "qemu-system-x86_64", "QEMU, version 10 or later")
	flag.StringVar(&m.kernelDir, "kernel", "", "a folder that `scripts/unpack-debian host-kernel` made")
	flag.Func("copy", "a file or folder that the machine has at the same path; can be repeated", func(path string) error {
		path, err := filepath.Abs(path)
		m.copies = append(m.copies, path)
		return err
	})
	shared := []string{"/usr", "/etc"}
	flag.Func("share", "a folder that the machine reads from this host, at the same path; can be repeated", func(path string) error {
		path, err := filepath.Abs(path)
		shared = append(shared, path)
		return err
	})
	systemd := flag.Bool("systemd", false, "make this host's systemd the machine's init")
	timeout := flag.Duration("timeout", 3*time.Hour, "when to give up")
	flag.Parse()
	if flag.NArg() == 0 || m.kernelDir == "" {
		log.Fatal("usage: nested -kernel DIR [-qemu PROGRAM] [-copy PATH]... [-share DIR]... [-systemd] COMMAND...")
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	ctx, cancel := context.WithTimeout(ctx, *timeout)
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool { return !strings.HasPrefix(variable, "COPPICE_TEST_") })
	err := m.run(ctx, job{Args: flag.Args(), Env: append(env, "PATH=/usr/sbin:/usr/bin", "HOME=/root"), Shared: shared, Systemd: *systemd})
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
	files, err := initrd.Modules(filepath.Join(m.kernelDir, "modules"), modules...)
	if err != nil {
		return err
	}
	if err := initrd.Write(archive, "/proc/self/exe", files, nil); err != nil {
		return err
	}

	// QEMU emulates only AMD's virtualization. With two processors it is no faster, and can hang.
	args := append(strings.Fields("-M q35 -accel tcg -cpu max,vendor=AuthenticAMD -smp 1 -m 6144 -nodefaults -nic none -display none -no-reboot"),
		"-serial", "stdio", "-serial", "file:"+verdict,
		"-kernel", filepath.Join(m.kernelDir, "vmlinux"), "-initrd", archive, "-append", "console=ttyS0 loglevel=3 panic=-1 mitigations=off",
		"-drive", "format=raw,if=virtio,cache=unsafe,file="+disk)
	for i, path := range j.Shared {
		args = append(args, "-virtfs", fmt.Sprintf("local,security_model=none,readonly=on,multidevs=remap,mount_tag=host%d,path=%s", i, strings.ReplaceAll(path, ",", ",,")))
	}
	if err := execute(ctx, m.qemu, args...); err != nil {
		return errors.Join(err, ctx.Err())
	}
	said, err := os.ReadFile(verdict)
	if text := strings.TrimSpace(string(said)); err == nil && text != passed {
		return fmt.Errorf("the command did not pass: %s", cmp.Or(text, "the machine crashed"))
	}
	return err
}

// writeDisk makes the machine's root. It always has the base template, which the
// machine could not build without a network.
func (m machine) writeDisk(ctx context.Context, disk string, j job) error {
	base, err := baseimage.Ensure(ctx, baseimage.CacheDir, os.Stderr)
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
	if err := execute(ctx, "cp", slices.Concat([]string{"-RL", "--parents", base}, m.copies, []string{tree})...); err != nil {
		return err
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
