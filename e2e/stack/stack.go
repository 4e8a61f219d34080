// Package stack runs a real, throwaway Coppice stack for tests, the tour and the
// benchmarks, and looks at it from the host's side. It needs root.
//
// These variables adapt it to another driver or machine:
//
//	COPPICE_TEST_ISOLATION      the driver; the default is gvisor
//	COPPICE_TEST_CONFIG         a YAML file of settings, such as the driver's
//	COPPICE_TEST_TIMEOUT_SCALE  multiplies every timeout
//	COPPICE_TEST_BIN            the programs; the default is the checkout's bin/
//	COPPICE_TEST_OLD_BIN        an earlier version's programs, to test an upgrade from
package stack

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/config"
)

// upDownTime includes building the base template on a new machine.
const upDownTime = 15 * time.Minute

// Options says what kind of stack to run. Every field is optional.
type Options struct {
	// Program is the coppice to run. The default is Bin("coppice").
	Program string
	// Isolation is the driver. The default is Isolation().
	Isolation string
	// Settings override the configuration, by paths such as "node.pool_size".
	Settings map[string]any
	// Flags are added to `coppice up`, and win over the harness's own.
	Flags []string
	// Wrapper goes before every command, to enter a namespace for instance.
	Wrapper []string
}

// Stack is one data directory and its services.
type Stack struct {
	// Options may be changed before an Up.
	Options
	// Client is connected anew by each Up.
	*client.Client
	// Config is what the last Up put in effect.
	Config config.Config
	// DataDir is the stack's --data-dir.
	DataDir string

	root string
	// seen holds processes that were the stack's, whatever became of their parents.
	seen map[process]bool
}

// New makes a stack that is not up yet. Close removes it.
func New(options Options) (*Stack, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("a stack needs root: run this with sudo")
	}
	if _, err := timeoutScale(); err != nil {
		return nil, err
	}
	options.Program = cmp.Or(options.Program, Bin("coppice"))
	options.Isolation = cmp.Or(options.Isolation, Isolation())
	if _, err := os.Stat(options.Program); err != nil {
		return nil, fmt.Errorf("%w: run `make build` first", err)
	}
	// /tmp is often held in memory.
	root, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "coppice-")
	if err == nil {
		root, err = filepath.EvalSymlinks(root)
	}
	if err != nil {
		return nil, err
	}
	return &Stack{Options: options, DataDir: filepath.Join(root, "data"), root: root, seen: map[process]bool{}}, nil
}

// Start is New and Up.
func Start(options Options) (*Stack, error) {
	s, err := New(options)
	if err != nil {
		return nil, err
	}
	if err := s.Up(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Up runs `coppice up --detach`, and connects Client unless the stack is only a node.
func (s *Stack) Up() error { return s.UpBy("up", "--detach") }

// UpBy is Up by another command that takes its flags.
func (s *Stack) UpBy(command ...string) error {
	file := filepath.Join(s.root, "config.yaml")
	if err := writeSettings(file, s.Settings); err != nil {
		return err
	}
	if err := s.manage(slices.Concat(command, []string{
		"--data-dir", s.DataDir, "--listen", "127.0.0.1:0", "--isolation", s.Isolation, "--config", file,
	}, s.Flags)...); err != nil {
		return err
	}
	effective := config.Default()
	if err := effective.Load(filepath.Join(s.DataDir, "run", "config.yaml")); err != nil {
		return err
	}
	if s.Config = effective; effective.Fleet.Joined() {
		return nil
	}
	access, err := client.StackConfig(s.DataDir)
	if err != nil {
		return err
	}
	access.RetryFor = Scaled(time.Minute)
	s.disconnect()
	s.Client, err = client.New(access)
	return err
}

// Down runs `coppice down`, and fails if anything of the stack is left on the host.
func (s *Stack) Down(flags ...string) error {
	s.rememberProcesses()
	if err := s.manage(append([]string{"down", "--data-dir", s.DataDir}, flags...)...); err != nil {
		return err
	}
	// The kernel frees loop devices asynchronously, and init reaps orphans likewise.
	return Eventually(context.Background(), 10*time.Second, func() error {
		left, err := s.Leftovers()
		if err == nil && len(left) > 0 {
			err = fmt.Errorf("`coppice down` left behind:\n  %s", strings.Join(left, "\n  "))
		}
		return err
	})
}

// Close takes the stack down by force and removes its data, unless something was left.
func (s *Stack) Close() error {
	s.disconnect()
	if err := s.Down("--force"); err != nil {
		return fmt.Errorf("%w\nThe data directory %s was kept", err, s.DataDir)
	}
	return os.RemoveAll(s.root)
}

func (s *Stack) disconnect() {
	if s.Client != nil {
		_ = s.Client.Close()
	}
}

// Command prepares `coppice args...` as a user of this stack would run it.
func (s *Stack) Command(ctx context.Context, args ...string) *exec.Cmd {
	return s.wrap(ctx, s.Program, args...)
}

func (s *Stack) wrap(ctx context.Context, program string, args ...string) *exec.Cmd {
	line := slices.Concat(s.Wrapper, []string{program}, args)
	cmd := exec.CommandContext(ctx, line[0], line[1:]...)
	// The caller's own variables could point at a real installation.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "COPPICE_") })
	cmd.Env = append(cmd.Env, "COPPICE_DATA_DIR="+s.DataDir)
	cmd.WaitDelay = Scaled(5 * time.Second)
	return cmd
}

// Coppice runs a command that must succeed, and returns its trimmed standard output.
func (s *Stack) Coppice(ctx context.Context, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := s.Command(ctx, args...)
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("coppice %s: %w\n%s", strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return strings.TrimSpace(string(stdout)), err
}

// manage runs up or down to its end, even for a caller that was interrupted.
func (s *Stack) manage(args ...string) error {
	ctx, cancel := context.WithTimeout(context.Background(), Scaled(upDownTime))
	defer cancel()
	_, err := s.Coppice(ctx, args...)
	return err
}

// Logs returns the last lines of each service's log.
func (s *Stack) Logs(lines int) string {
	var text strings.Builder
	paths, _ := filepath.Glob(filepath.Join(s.DataDir, "log", "*.log"))
	for _, path := range paths {
		log, _ := os.ReadFile(path)
		all := slices.Collect(strings.Lines(string(log)))
		fmt.Fprintf(&text, "--- %s\n%s", filepath.Base(path), strings.Join(all[max(0, len(all)-lines):], ""))
	}
	return text.String()
}
