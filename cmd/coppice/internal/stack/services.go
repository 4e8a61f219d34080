package stack

import (
	"net"
	"path/filepath"
	"slices"

	"github.com/coppice/coppice/internal/config"
)

// CertificateFile is the name of a service's fleet certificate in its state directory.
const CertificateFile = "identity.pem"

// Service is one of the processes of a stack.
type Service struct {
	Name string
	// number determines the service's user id and its socket's group id. It must never change,
	// because stored files are owned by those ids.
	number uint32
}

// The services.
var (
	Redis       = &Service{Name: "redis", number: 0}
	Credentials = &Service{Name: "credentials", number: 1}
	Snapshotter = &Service{Name: "snapshotter", number: 2}
	Scheduler   = &Service{Name: "scheduler", number: 3}
	Gateway     = &Service{Name: "gateway", number: 5}
	Edge        = &Service{Name: "edge", number: 6}
	Node        = &Service{Name: "node", number: 4}

	// calls lists the services whose sockets each service may connect to. The node runs as root,
	// and can connect to all of them.
	calls = map[*Service][]*Service{
		Credentials: {Redis},
		Snapshotter: {Credentials},
		Scheduler:   {Redis, Credentials, Snapshotter, Node},
		Gateway:     {Credentials},
	}

	// Services is in start order, and they stop in reverse. The gateway follows the scheduler, so that it
	// can deliver its last audit records. A new service also needs its addresses set in hostsetup.
	Services = []*Service{Redis, Credentials, Snapshotter, Edge, Scheduler, Gateway, Node}
)

// MayCall reports whether the service's user is allowed to connect to other's socket.
func (v *Service) MayCall(other *Service) bool { return slices.Contains(calls[v], other) }

// Program is the file name of the service's program.
func (v *Service) Program() string { return "coppice-" + v.Name }

// ServicesFor lists the services that the stack runs with these settings.
func (s *Stack) ServicesFor(conf config.Config) []*Service {
	return slices.DeleteFunc(slices.Clone(Services), func(v *Service) bool { return !s.Runs(conf, v) })
}

// Runs reports whether the stack runs a service with these settings.
func (s *Stack) Runs(conf config.Config, v *Service) bool {
	switch v {
	case Node, Gateway:
		return conf.Fleet.Listen == ""
	case Scheduler, Credentials, Edge:
		return !conf.Fleet.Joined()
	case Redis:
		return !conf.Fleet.Joined() && (conf.Redis.URL == "" || conf.Redis.URL == s.OwnRedisURL())
	default:
		return true
	}
}

// OwnRedisURL is the URL of the Redis that the stack runs unless it is given another.
func (s *Stack) OwnRedisURL() string { return "unix://" + s.Socket(Redis) }

// Socket is the path of the service's Unix socket.
func (s *Stack) Socket(v *Service) string { return s.RuntimePath("sock", v.Name, "rpc.sock") }

// Address is that socket as a gRPC address.
func (s *Stack) Address(v *Service) string { return "unix:" + s.Socket(v) }

// MetricsSocket is where a supervised service serves its metrics, for the supervisor to merge.
func (s *Stack) MetricsSocket(v *Service) string {
	return s.RuntimePath("sock", v.Name, "metrics.sock")
}

// StateDir is the service's persistent directory.
func (s *Stack) StateDir(v *Service) string { return s.RuntimePath("state", v.Name) }

// PrivatePath returns a path in a directory that only the service can read.
func (s *Stack) PrivatePath(v *Service, name string) string {
	return s.RuntimePath("private", v.Name, name)
}

// InstalledPath returns the path of one of Coppice's programs.
func (s *Stack) InstalledPath(name string) string {
	return filepath.Join(filepath.Dir(s.Executable), name)
}

// LocalAddress returns the address at which this host can connect to one of its own listeners.
func LocalAddress(address string) string {
	if host, port, _ := net.SplitHostPort(address); host == "" || net.ParseIP(host).IsUnspecified() {
		return net.JoinHostPort("127.0.0.1", port)
	}
	return address
}
