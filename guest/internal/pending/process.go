package pending

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/machine"
)

// process is what /proc says of a process.
type process struct {
	pid, parent int
	name        string
	// auxv holds random addresses that a fork keeps and an exec replaces.
	auxv         []byte
	catchesAlarm bool
	// listens and connected are about its TCP sockets.
	listens, connected bool
	hasTimerFile       bool
}

// listProcesses returns all processes but the daemon, by id.
func listProcesses() (map[int]*process, error) {
	pids, err := machine.Processes()
	if err != nil {
		return nil, err
	}
	listening, connected := machine.Sockets()
	all := map[int]*process{}
	for _, pid := range pids {
		// One that has ended meanwhile has no threads either, which examine notices.
		dir := fmt.Sprint("/proc/", pid)
		status := readStatus(dir)
		p := &process{pid: pid, name: status["Name"]}
		p.parent, _ = strconv.Atoi(status["PPid"])
		p.auxv, _ = os.ReadFile(dir + "/auxv")
		caught, _ := strconv.ParseUint(status["SigCgt"], 16, 64)
		p.catchesAlarm = caught&(1<<(unix.SIGALRM-1)) != 0
		files, _ := os.ReadDir(dir + "/fd")
		for _, file := range files {
			target, _ := os.Readlink(dir + "/fd/" + file.Name())
			p.listens, p.connected = p.listens || listening[target], p.connected || connected[target]
			p.hasTimerFile = p.hasTimerFile || target == "anon_inode:[timerfd]"
		}
		all[pid] = p
	}
	return all, nil
}

// isWorker reports whether a server forked p to run the server's own code, as
// PostgreSQL does for its checkpointer.
func (p *process) isWorker(all map[int]*process) bool {
	parent := all[p.parent]
	return !p.listens && parent != nil && parent.listens && len(p.auxv) > 0 && bytes.Equal(p.auxv, parent.auxv)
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
