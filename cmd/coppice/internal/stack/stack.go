// Package stack describes the Coppice installation in one data directory: where its files and
// sockets are, which services it has and which users they run as. It starts nothing. The
// packages that set a stack up, run it and back it up all build on this one.
//
// docs/one-machine.md describes the files.
package stack

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/mounts"
	"github.com/coppice/coppice/cmd/coppice/internal/stack/volume"
	"github.com/coppice/coppice/internal/config"
)

// runtimeRoot holds every stack's runtime directory.
const runtimeRoot = "/run/coppice"

// Stack is the set of services that run from one data directory.
type Stack struct {
	// DataDir holds everything that must survive a reboot. Its path may be long, or closed to
	// other users.
	DataDir string
	// RuntimeDir gives the services short paths that their users can reach. It exists from
	// `up` until `down`.
	RuntimeDir string
	// Executable is this program. Coppice's other programs are in the same directory.
	Executable string
	// Log receives progress messages.
	Log io.Writer
}

// Open returns the stack in dataDir, which need not exist yet.
func Open(dataDir string, log io.Writer) (*Stack, error) {
	if dataDir == "" {
		return nil, errors.New("--data-dir must not be empty")
	}
	dataDir, err := realPath(dataDir)
	if err != nil {
		return nil, fmt.Errorf("--data-dir: %w", err)
	}
	if info, err := os.Stat(dataDir); err == nil && !info.IsDir() {
		return nil, fmt.Errorf("--data-dir: %s is not a directory", dataDir)
	}
	root, err := realPath(runtimeRoot)
	if err != nil {
		return nil, err
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	sum := sha256.Sum256([]byte(dataDir))
	runtimeDir := filepath.Join(root, fmt.Sprintf("%x", sum[:5]))
	return &Stack{DataDir: dataDir, RuntimeDir: runtimeDir, Executable: self, Log: log}, nil
}

// realPath makes a path absolute and resolves its links, whether or not it exists yet.
func realPath(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	resolved, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) {
		parent, err := realPath(filepath.Dir(path))
		return filepath.Join(parent, filepath.Base(path)), err
	}
	return resolved, err
}

// DataPath returns a path in the data directory.
func (s *Stack) DataPath(path ...string) string {
	return filepath.Join(s.DataDir, filepath.Join(path...))
}

// RuntimePath returns a path in the runtime directory.
func (s *Stack) RuntimePath(path ...string) string {
	return filepath.Join(s.RuntimeDir, filepath.Join(path...))
}

// Volume returns the btrfs volume of the stack's node.
func (s *Stack) Volume() volume.Volume {
	return volume.Volume{DataDir: s.DataDir, Mountpoint: s.RuntimePath("volume")}
}

// StartedMarker is a file that exists from just before the node first starts until its sandboxes
// have been destroyed.
func (s *Stack) StartedMarker() string { return s.RuntimePath("started") }

// RestoreMarker is a file that exists until a restore from a backup has finished.
func (s *Stack) RestoreMarker() string { return s.DataPath("restoring") }

// MayHaveSandboxes reports whether sandboxes may be running, as they are after the supervisor
// has died. It is false for what a reboot leaves behind, because the volume is then not mounted.
func (s *Stack) MayHaveSandboxes() bool {
	return Exists(s.StartedMarker()) && mounts.At(s.Volume().Mountpoint)
}

// Config returns the configuration that the stack was last prepared with.
func (s *Stack) Config() (config.Config, error) {
	conf := config.Default()
	err := conf.Load(s.DataPath("run", "config.yaml"))
	return conf, err
}

// Connect returns an API client with the platform key, which has access to every organisation's
// sessions.
func (s *Stack) Connect(retryFor time.Duration) (*client.Client, error) {
	access, err := client.StackConfig(s.DataDir)
	if err != nil {
		return nil, err
	}
	ids, err := s.ReadIdentity()
	if err != nil {
		return nil, err
	}
	access.APIKey, access.RetryFor = ids.PlatformKey, retryFor
	return client.New(access)
}

// Logf prints a line of progress.
func (s *Stack) Logf(format string, args ...any) {
	fmt.Fprintf(s.Log, format+"\n", args...)
}

// RequireRoot fails unless this process runs as root.
func RequireRoot() error {
	if os.Geteuid() != 0 {
		return errors.New("this needs root, to mount disks and make namespaces and control groups: run it with sudo")
	}
	return nil
}
