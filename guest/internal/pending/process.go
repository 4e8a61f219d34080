package pending

import (
	"bytes"
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/machine"
)

// process is a process's information from /proc.
type process struct {
	pid, parent int
	// name is the process's own name, and program is the name of its executable.
	name, program string
	// auxv holds random addresses that a fork keeps and an exec replaces.
	auxv         []byte
	catchesAlarm bool
	// sockets holds the kinds of socket that it has open.
	sockets                    map[machine.SocketKind]bool
	hasTimerFile, ownsTerminal bool
}

// listProcesses returns all processes but the daemon, by id.
func listProcesses() (map[int]*process, error) {
	pids, err := machine.Processes()
	if err != nil {
		return nil, err
	}
	sockets := machine.Sockets()
	all := map[int]*process{}
	for _, pid := range pids {
		// A process that has just exited has no threads either, which examine detects.
		dir := fmt.Sprint("/proc/", pid)
		status := readStatus(dir)
		p := &process{pid: pid, name: status["Name"], sockets: map[machine.SocketKind]bool{}}
		p.parent, _ = strconv.Atoi(status["PPid"])
		executable, _ := os.Readlink(dir + "/exe")
		p.program = path.Base(executable)
		p.auxv, _ = os.ReadFile(dir + "/auxv")
		caught, _ := strconv.ParseUint(status["SigCgt"], 16, 64)
		p.catchesAlarm = caught&(1<<(unix.SIGALRM-1)) != 0
		files, _ := os.ReadDir(dir + "/fd")
		for _, file := range files {
			target, _ := os.Readlink(dir + "/fd/" + file.Name())
			p.sockets[sockets[target]] = true
			p.hasTimerFile = p.hasTimerFile || target == "anon_inode:[timerfd]"
			p.ownsTerminal = p.ownsTerminal || path.Base(target) == "ptmx"
		}
		all[pid] = p
	}
	return all, nil
}

func (p *process) isServer() bool { return p.sockets[machine.TCPListener] }

func (p *process) isTerminal(file int) bool {
	target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", p.pid, file))
	return target == "/dev/tty" || strings.HasPrefix(target, "/dev/pts/")
}

// isHelper reports whether p only serves other processes, so that its event loop's timeouts count
// as housekeeping however long they are. That is true of a terminal multiplexer such as tmux, and
// of a server's fork without exec, such as PostgreSQL's checkpointer.
func (p *process) isHelper(all map[int]*process) bool {
	parent := all[p.parent]
	forked := parent != nil && parent.isServer() && len(p.auxv) > 0 && bytes.Equal(p.auxv, parent.auxv)
	return !p.isServer() && (forked || p.sockets[machine.UnixListener] && p.ownsTerminal)
}

func (p *process) threads() (tids []int, _ error) {
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", p.pid))
	for _, entry := range entries {
		if tid, err := strconv.Atoi(entry.Name()); err == nil {
			tids = append(tids, tid)
		}
	}
	return tids, err
}

// readStatus returns the fields of a process's or a thread's status file, if it has one.
func readStatus(dir string) map[string]string {
	text, _ := os.ReadFile(dir + "/status")
	fields := map[string]string{}
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(line, ":")
		fields[name] = strings.TrimSpace(value)
	}
	return fields
}
