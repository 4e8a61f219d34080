package main

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// The programs' file names in a runtime directory.
const firecrackerName, jailerName = "firecracker", "jailer"

// installation is a build of Firecracker.
type installation struct {
	firecracker, jailer string
	firecrackerSize     int64
	compatibility       map[string]string
}

// findInstallation returns the build in dir, or the installed one if dir is empty.
func (d *driver) findInstallation(dir string) (*installation, error) {
	firecracker, jailer := d.settings.Firecracker, d.settings.Jailer
	if dir != "" {
		firecracker, jailer = filepath.Join(dir, firecrackerName), filepath.Join(dir, jailerName)
	}
	firecracker, err := locate(firecrackerName, firecracker)
	if err != nil {
		return nil, err
	}
	jailer, err = locate(jailerName, jailer)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(firecracker)
	if err != nil {
		return nil, err
	}
	build, err := d.build.of(firecracker, info)
	if err != nil {
		return nil, err
	}
	cpu, err := describeCPU()
	if err != nil {
		return nil, err
	}
	return &installation{
		firecracker: firecracker, jailer: jailer, firecrackerSize: info.Size(),
		compatibility: map[string]string{"driver": "firecracker", "build": build, "cpu": cpu, "host_kernel": kernelSeries()},
	}, nil
}

// locate finds a program by its setting, or beside the plugin, or on PATH.
func locate(name, setting string) (string, error) {
	wanted := setting
	if wanted == "" {
		wanted = name
		if _, err := os.Stat(pluginDirPath(name)); err == nil {
			wanted = pluginDirPath(name)
		}
	}
	path, err := exec.LookPath(wanted)
	if err != nil {
		return "", fmt.Errorf("%s is not installed (%w): run `make firecracker`, or give its path in the setting `%[1]s`", name, err)
	}
	if path, err = filepath.Abs(path); err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}

// pluginDirPath returns a path in the plugin's directory. If that directory cannot be found, the
// error about the missing file names the path that was tried.
func pluginDirPath(name string) string {
	self, _ := os.Executable()
	return filepath.Join(filepath.Dir(self), name)
}

// describeCPU returns the CPU's model and a digest of its features, since a hypervisor may hide
// some. Firecracker itself does not check that a snapshot matches the CPU.
var describeCPU = sync.OnceValues(func() (string, error) {
	listed, err := os.ReadFile("/proc/cpuinfo")
	first, _, _ := strings.Cut(string(listed), "\n\n")
	fields := map[string]string{}
	for line := range strings.Lines(first) {
		name, value, _ := strings.Cut(line, ":")
		fields[strings.TrimSpace(name)] = strings.TrimSpace(value)
	}
	model := runtime.GOARCH
	for _, name := range modelFields {
		model += "-" + fields[name]
	}
	features := sha256.Sum256(fmt.Append(nil, slices.Sorted(strings.FieldsSeq(fields[featuresField]))))
	return fmt.Sprintf("%s-%x", model, features[:8]), err
})

// kernelSeries returns the host kernel's series, such as "6.12". KVM's saved state differs between
// series.
func kernelSeries() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // It fails only for a bad pointer.
	var major, minor int
	_, _ = fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	return fmt.Sprintf("%d.%d", major, minor)
}

// cachedDigest reads a file again only when it has been replaced or written.
type cachedDigest struct {
	mu     sync.Mutex
	info   os.FileInfo
	digest string
}

func (c *cachedDigest) of(path string, info os.FileInfo) (string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.info == nil || !os.SameFile(c.info, info) || c.info.Size() != info.Size() || !c.info.ModTime().Equal(info.ModTime()) {
		digest, err := digestFiles(path)
		if err != nil {
			return "", err
		}
		c.info, c.digest = info, digest
	}
	return c.digest, nil
}

func digestFiles(paths ...string) (string, error) {
	digest := sha256.New()
	for _, path := range paths {
		file, err := os.Open(path)
		if err != nil {
			return "", err
		}
		_, err = io.Copy(digest, file)
		_ = file.Close()
		if err != nil {
			return "", err
		}
	}
	return hex.EncodeToString(digest.Sum(nil)), nil
}
