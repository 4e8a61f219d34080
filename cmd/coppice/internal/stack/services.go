package stack

import (
	"bufio"
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/supervisor"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/pluginhost"
)

// service is one process of a stack.
type service struct {
	name string
	// number picks the service's user and its socket's group. It owns files, so it
	// never changes.
	number uint32
}

var (
	redis       = &service{name: "redis", number: 0}
	credentials = &service{name: "credentials", number: 1}
	snapshotter = &service{name: "snapshotter", number: 2}
	scheduler   = &service{name: "scheduler", number: 3}
	gateway     = &service{name: "gateway", number: 5}
	edge        = &service{name: "edge", number: 6}
	node        = &service{name: "node", number: 4}

	// calls names whose sockets each service may reach. The node is root, and reaches all.
	calls = map[*service][]*service{
		credentials: {redis, snapshotter},
		snapshotter: {credentials, scheduler, node},
		scheduler:   {redis, credentials, snapshotter, node},
		gateway:     {credentials},
	}

	// services is in the order of starting. A new one also needs its addresses in wire.
	services = []*service{redis, credentials, snapshotter, gateway, edge, scheduler, node}
)

// servicesOf lists the services that a stack with these settings runs.
func (s *stack) servicesOf(conf config.Config) []*service {
	return slices.DeleteFunc(slices.Clone(services), func(v *service) bool { return !s.runs(conf, v) })
}

func (s *stack) runs(conf config.Config, v *service) bool {
	switch v {
	case node, gateway:
		return conf.Fleet.Listen == ""
	case scheduler, credentials, edge:
		return !conf.Fleet.Joined()
	case redis:
		return !conf.Fleet.Joined() && (conf.Redis.URL == "" || conf.Redis.URL == s.ownRedis())
	default:
		return true
	}
}

func (s *stack) ownRedis() string { return "unix://" + s.socket(redis) }

func (v *service) executable() string { return "coppice-" + v.name }

func (s *stack) socket(v *service) string  { return s.runtime("sock", v.name, "rpc.sock") }
func (s *stack) address(v *service) string { return "unix:" + s.socket(v) }

// stateDir is the service's own, and lasts.
func (s *stack) stateDir(v *service) string { return s.runtime("state", v.name) }

// private is a file that only the service can read.
func (s *stack) private(v *service, name string) string { return s.runtime("private", v.name, name) }

// installed is where one of Coppice's programs is.
func (s *stack) installed(name string) string { return filepath.Join(filepath.Dir(s.self), name) }

func (s *stack) program(v *service, ids identity, conf config.Config) supervisor.Program {
	program := supervisor.Program{
		Name:    v.name,
		Args:    []string{s.runtime("bin", v.executable()), "--config", s.private(v, "config.yaml")},
		Env:     []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + s.private(v, "tmp")},
		User:    &syscall.Credential{Uid: uint32(ids.user(v)), Gid: uint32(ids.group(v))},
		Serving: func() bool { return answers("unix", s.socket(v), "", "") },
	}
	for _, callee := range calls[v] {
		program.User.Groups = append(program.User.Groups, uint32(ids.callers(callee)))
	}
	switch v {
	case redis:
		program.Args = []string{
			"redis-server", "--port", "0", "--unixsocket", s.socket(v), "--unixsocketperm", "666", "--dir", s.stateDir(v),
			"--appendonly", "yes", "--appendfsync", "always", "--save", "", "--maxmemory-policy", "noeviction",
		}
		// Redis listens, and refuses commands, while it loads its data.
		program.Serving = func() bool { return answers("unix", s.socket(v), "PING\r\n", "+PONG\r\n") }
	case credentials:
		program.Prepare = func(ctx context.Context) error { return s.loadRestoredKeys(ctx, conf) }
	case snapshotter:
		program.Env = append(program.Env, pluginhost.AWSEnv()...)
	case scheduler:
		if conf.Fleet.Listen != "" {
			// It has no socket then, and nothing starts after it.
			program.Serving = func() bool { return true }
		}
	case edge:
		program.Serving = func() bool { return answers("tcp", conf.Edge.Listen, "", "") }
	case node:
		program.Args[0] = s.installed(v.executable())
	}
	return program
}

// answers reports whether a socket takes a connection and, given a question,
// replies with that line.
func answers(network, socket, question, answer string) bool {
	conn, err := net.DialTimeout(network, socket, time.Second)
	if err != nil {
		return false
	}
	defer conn.Close()
	if question == "" {
		return true
	}
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	_, _ = conn.Write([]byte(question))
	line, _ := bufio.NewReader(conn).ReadString('\n')
	return line == answer
}
