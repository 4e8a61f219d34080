package stack

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// gVisorFiles matches the files of a build of gVisor.
var gVisorFiles = []string{"runsc", "gvisor-bin/*"}

// Install replaces the programs in dir with those in from that a stack on gVisor and local storage
// needs, as `make install` would. mark is appended to each file, so that it counts as another build.
func Install(dir, from, mark string) error {
	patterns := []string{"coppice", "coppice-*-local", "coppice-isolation-gvisor"}
	for _, name := range strings.Fields("guest node scheduler snapshotter credentials gateway edge") {
		patterns = append(patterns, "coppice-"+name)
	}
	return copyPrograms(dir, from, patterns, func(program []byte) []byte { return append(program, mark...) })
}

// InstallGVisor replaces the gVisor in dir with the one under test, with the end of its version
// string changed. gVisor refuses to restore a checkpoint of another version.
func InstallGVisor(dir, suffix string) error {
	printed, err := exec.Command(Bin("runsc"), "--version").Output()
	var version string
	if err == nil {
		_, err = fmt.Sscanf(string(printed), "runsc version %s", &version)
	}
	if err := errors.Join(err, os.RemoveAll(filepath.Join(dir, "gvisor-bin"))); err != nil {
		return err
	}
	return copyPrograms(dir, Bin(""), gVisorFiles, func(program []byte) []byte {
		return bytes.ReplaceAll(program, []byte(version), []byte(version[:len(version)-len(suffix)]+suffix))
	})
}

func copyPrograms(dir, from string, patterns []string, change func([]byte) []byte) error {
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(filepath.Join(from, pattern))
		for _, path := range paths {
			target := filepath.Join(dir, filepath.Dir(pattern), filepath.Base(path))
			program, err := os.ReadFile(path)
			if err := errors.Join(err, os.MkdirAll(filepath.Dir(target), 0o755), os.RemoveAll(target)); err != nil {
				return err
			}
			if err := errors.Join(os.WriteFile(target, change(program), 0o755), os.Chmod(target, 0o755)); err != nil {
				return err
			}
		}
	}
	return nil
}

// Restart replaces the services of a stack that is up, and connects Client anew.
func (s *Stack) Restart() error {
	s.rememberProcesses()
	return s.UpBy("up", "--detach", "--restart")
}
