package stack

import (
	"bufio"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup/prereq"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
)

// Process describes how to start a service.
type Process struct {
	Args, Env []string
	User      *syscall.Credential
	// Serving reports whether the service is ready for those that start after it.
	Serving func() bool
}

// Process returns how to start a service.
func (s *Stack) Process(v *Service, ids Identity, conf config.Config) Process {
	process := Process{
		Args:    []string{s.RuntimePath("bin", v.Program()), "--config", s.PrivatePath(v, "config.yaml")},
		Env:     []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + s.PrivatePath(v, "tmp")},
		User:    &syscall.Credential{Uid: uint32(ids.User(v)), Gid: uint32(ids.Group(v))},
		Serving: func() bool { return s.Listening(v) },
	}
	for _, callee := range calls[v] {
		process.User.Groups = append(process.User.Groups, uint32(ids.SocketGroup(callee)))
	}
	switch v {
	case Redis:
		process.Args = []string{
			prereq.RedisServer(), "--port", "0", "--unixsocket", s.Socket(v), "--unixsocketperm", "666", "--dir", s.StateDir(v),
			"--appendonly", "yes", "--appendfsync", "always", "--save", "", "--maxmemory-policy", "noeviction",
		}
		// While Redis loads its data, it accepts connections but refuses commands.
		process.Serving = func() bool { return answers("unix", s.Socket(v), "PING\r\n", "+PONG\r\n") }
	case Snapshotter:
		process.Env = append(process.Env, pluginhost.AWSEnv()...)
	case Scheduler:
		if conf.Fleet.Listen != "" {
			// On a control host it is the last service to start, so nothing waits for it.
			process.Serving = func() bool { return true }
		}
	case Edge:
		process.Serving = func() bool { return answers("tcp", conf.Edge.Listen, "", "") }
	case Node:
		process.Args[0] = s.InstalledPath(v.Program())
	}
	return process
}

// Listening reports whether the service's socket accepts connections.
func (s *Stack) Listening(v *Service) bool { return answers("unix", s.Socket(v), "", "") }

// answers reports whether a socket accepts a connection and, if there is a request, replies to
// it with that response.
func answers(network, socket, request, response string) bool {
	conn, err := net.DialTimeout(network, socket, time.Second)
	if err != nil {
		return false
	}
	defer conn.Close()
	if request == "" {
		return true
	}
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	_, _ = conn.Write([]byte(request))
	line, _ := bufio.NewReader(conn).ReadString('\n')
	return line == response
}
