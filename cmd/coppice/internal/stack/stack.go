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

// stack is the services of one data directory.
type stack struct {
	// dataDir holds all that lasts. It may be long, or closed to other users.
	dataDir string
	// runtimeDir shows the services what they need under short, open paths. It is
	// there from up until down.
	runtimeDir string
	// self is this program, with the others beside it.
	self string
	// firstID and apiAddress are set only by the flags of `service prepare`.
	firstID    int
	apiAddress string

	stdout, stderr io.Writer
}

func open(dataDir string, stdout, stderr io.Writer) (*stack, error) {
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
	return &stack{dataDir: dataDir, runtimeDir: runtimeDir, self: self, stdout: stdout, stderr: stderr}, nil
}

// realPath gives a path one spelling, whether or not it exists yet.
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

func (s *stack) data(path ...string) string {
	return filepath.Join(s.dataDir, filepath.Join(path...))
}

func (s *stack) runtime(path ...string) string {
	return filepath.Join(s.runtimeDir, filepath.Join(path...))
}

func (s *stack) volume() volume.Volume {
	return volume.Volume{DataDir: s.dataDir, Mountpoint: s.runtime("volume")}
}

// startedMark is there from just before the node first starts until its sandboxes
// have been destroyed.
func (s *stack) startedMark() string { return s.runtime("started") }

// mayHaveSandboxes tells a stack whose supervisor died from what a reboot left.
func (s *stack) mayHaveSandboxes() bool {
	return exists(s.startedMark()) && mounts.At(s.volume().Mountpoint)
}

// effective is the configuration of the last `up`.
func (s *stack) effective() (config.Config, error) {
	conf := config.Default()
	err := conf.Load(s.data("run", "config.yaml"))
	return conf, err
}

// connect calls with the platform's key, which reaches every organisation's sessions.
func (s *stack) connect(retryFor time.Duration) (*client.Client, error) {
	access, err := client.StackConfig(s.dataDir)
	if err != nil {
		return nil, err
	}
	ids, err := s.readIdentity()
	if err != nil {
		return nil, err
	}
	access.APIKey, access.RetryFor = ids.PlatformKey, retryFor
	return client.New(access)
}

// say reports progress.
func (s *stack) say(format string, args ...any) {
	fmt.Fprintf(s.stderr, format+"\n", args...)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
