package stack

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// pluginHosts names the service that runs each kind of plugin.
var pluginHosts = map[string]string{"isolation": "node", "storage": "snapshotter", "vault": "credentials"}

// process is one process of the host. The start time tells it from a later one with its id.
type process struct {
	pid     int
	started string
}

func (p process) read(name string) string {
	text, _ := os.ReadFile(filepath.Join("/proc", strconv.Itoa(p.pid), name))
	return strings.ReplaceAll(string(text), "\x00", " ")
}

// processes returns the host's live processes, each with its parent's id.
func processes() map[process]int {
	all := map[process]int{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// See proc_pid_stat(5). These are the fields from the third on.
		stat := process{pid: pid}.read("stat")
		fields := strings.Fields(stat[strings.LastIndex(stat, ")")+1:])
		if len(fields) > 19 && fields[0] != "Z" {
			all[process{pid, fields[19]}], _ = strconv.Atoi(fields[1])
		}
	}
	return all
}

// rememberProcesses notes the supervisor and all that descends from it.
func (s *Stack) rememberProcesses() {
	supervisor, err := s.find("supervisor")
	if err != nil {
		return
	}
	all := processes()
	var visit func(process)
	visit = func(p process) {
		s.seen[p] = true
		for child, parent := range all {
			if parent == p.pid {
				visit(child)
			}
		}
	}
	visit(supervisor)
}

func (s *Stack) find(part string) (process, error) {
	service, isPlugin := pluginHosts[part]
	if !isPlugin {
		service = part
	}
	text, err := os.ReadFile(filepath.Join(s.DataDir, "run", service+".pid"))
	if err != nil {
		return process{}, err
	}
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return process{}, err
	}
	for p, parent := range processes() {
		if !isPlugin && p.pid == pid || isPlugin && parent == pid && strings.Contains(p.read("cmdline"), "/coppice-"+part+"-") {
			return p, nil
		}
	}
	return process{}, fmt.Errorf("the stack's %s is not running", part)
}

// PID waits for a part of the stack to run, and returns its process id. A part is
// supervisor, redis, a service's name, or a kind of plugin.
func (s *Stack) PID(ctx context.Context, part string) (int, error) {
	var found process
	err := Eventually(ctx, 30*time.Second, func() (err error) {
		found, err = s.find(part)
		return err
	})
	s.rememberProcesses()
	return found.pid, err
}

// Signal signals a part of the stack.
func (s *Stack) Signal(ctx context.Context, part string, signal syscall.Signal) error {
	pid, err := s.PID(ctx, part)
	if err != nil {
		return err
	}
	return syscall.Kill(pid, signal)
}

// Runs reports whether a part of the stack is running now.
func (s *Stack) Runs(part string) bool {
	_, err := s.find(part)
	return err == nil
}
