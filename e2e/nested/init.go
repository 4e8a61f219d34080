package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// runAsInit sets the machine up, and runs the job or leaves that to systemd.
func runAsInit() {
	var j job
	err := switchToDisk()
	if err == nil {
		err = j.load()
	}
	if err == nil {
		err = setUp(j.Shared)
	}
	if err == nil && j.Systemd {
		err = becomeSystemd()
	} else if err == nil {
		err = j.run()
	}
	j.finish(err)
}

func runAsService() {
	var j job
	err := j.load()
	if err == nil {
		err = j.run()
	}
	j.finish(err)
}

// finish says how the job went on the second serial port, and ends the machine.
func (j *job) finish(err error) {
	verdict := passed
	if err != nil {
		verdict = err.Error()
		log.Print(err)
	}
	if err := os.WriteFile("/dev/"+j.VerdictPort, []byte(verdict), 0); err != nil {
		log.Print(err)
	}
	_ = unix.IoctlSetInt(unix.Stdout, unix.TCSBRK, 1) // tcdrain
	log.Print(unix.Reboot(unix.LINUX_REBOOT_CMD_POWER_OFF))
}

func switchToDisk() error {
	modules, err := filepath.Glob("/modules/*")
	for _, path := range modules {
		err = errors.Join(err, loadModule(path))
	}
	// The jailer cannot leave a root that is the initrd, so the disk goes over it.
	err = errors.Join(err, mount("dev", "/dev", "devtmpfs", ""), mount("/dev/vda", "/disk", "ext4", "noinit_itable"))
	if err != nil {
		return err
	}
	return errors.Join(unix.Chdir("/disk"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."))
}

func (j *job) load() error {
	encoded, err := os.ReadFile("/" + jobFile)
	return errors.Join(err, json.Unmarshal(encoded, j))
}

func setUp(shared []string) (err error) {
	for i, path := range shared {
		err = errors.Join(err, mount(fmt.Sprint("host", i), path, "9p", "trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro"))
	}
	for _, name := range []string{"bin", "sbin", "lib", "lib64"} {
		err = errors.Join(err, os.Symlink("usr/"+name, "/"+name))
	}
	for _, dir := range []string{"/tmp", "/var/tmp", "/root"} {
		err = errors.Join(err, os.MkdirAll(dir, 0o755), unix.Chmod(dir, 0o1777))
	}
	return errors.Join(err,
		mount("dev", "/dev", "devtmpfs", ""),
		mount("devpts", "/dev/pts", "devpts", "ptmxmode=666"),
		mount("proc", "/proc", "proc", ""),
		mount("sys", "/sys", "sysfs", ""),
		mount("cgroup", "/sys/fs/cgroup", "cgroup2", ""),
		mount("run", "/run", "tmpfs", "mode=755"),
		// A guest's idle processor would otherwise spin on the only one that there is.
		os.WriteFile("/sys/module/kvm/parameters/halt_poll_ns", []byte("0"), 0),
		os.Symlink("/proc/self/fd", "/dev/fd"),
		netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}),
	)
}

func loadModule(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	flags := unix.MODULE_INIT_COMPRESSED_FILE
	if strings.HasSuffix(path, ".ko") {
		flags = 0
	}
	return os.NewSyscallError("load "+path, unix.FinitModule(int(file.Fd()), "", flags))
}

func mount(source, target, kind, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	return os.NewSyscallError("mount "+target, unix.Mount(source, target, kind, unix.MS_NOATIME, options))
}

// run collects every orphan until the job has ended.
func (j *job) run() error {
	cmd := exec.Command("/usr/bin/env", j.Args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = j.Env, os.Stdout, os.Stderr
	if err := cmd.Start(); err != nil {
		return err
	}
	for {
		var result unix.WaitStatus
		switch pid, err := unix.Wait4(-1, &result, 0, nil); {
		case err != nil && !errors.Is(err, unix.EINTR):
			return err
		case pid != cmd.Process.Pid:
		case result.ExitStatus() != 0:
			return fmt.Errorf("it ended with status %d", result.ExitStatus())
		default:
			return nil
		}
	}
}
