package main

import (
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"

	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
)

func (i *installation) readVersion() error {
	printed, err := exec.Command(i.path, "--version").Output()
	if err != nil {
		return fmt.Errorf("%s --version: %w", i.path, err)
	}
	line, _, _ := strings.Cut(string(printed), "\n")
	i.version = strings.TrimPrefix(line, "runsc version ")
	return nil
}

// describe lists runsc and all its sidecars.
func (i *installation) describe() (*isolationv1.Runtime, error) {
	described := &isolationv1.Runtime{Files: map[string]string{runscName: i.path}, Version: i.version, Processor: processor()}
	dir := filepath.Join(filepath.Dir(i.path), sidecarDir)
	sidecars, err := os.ReadDir(dir)
	for _, sidecar := range sidecars {
		if !sidecar.IsDir() && !strings.HasPrefix(sidecar.Name(), ".") {
			described.Files[path.Join(sidecarDir, sidecar.Name())] = filepath.Join(dir, sidecar.Name())
		}
	}
	return described, err
}

// processor returns the CPU's model, or "" if the kernel does not report it. A later runsc may
// detect more features, and so compute a different `cpu` key on the same host.
func processor() string {
	listed, _ := os.ReadFile("/proc/cpuinfo")
	first, _, _ := strings.Cut(string(listed), "\n\n")
	var parts []string
	for line := range strings.Lines(first) {
		switch name, value, _ := strings.Cut(line, ":"); strings.TrimSpace(name) {
		case "vendor_id", "cpu family", "model", "CPU implementer", "CPU part":
			parts = append(parts, strings.TrimSpace(value))
		}
	}
	return strings.Join(parts, "-")
}
