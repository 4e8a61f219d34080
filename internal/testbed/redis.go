package testbed

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/config"
)

// RedisServer is a Redis on loopback that syncs every write.
type RedisServer struct {
	*redis.Client
	Address string

	t       testing.TB
	args    []string
	process *exec.Cmd
}

func freePort(t testing.TB) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}

// StartRedis runs a server until the test ends. lines are added to its configuration.
func StartRedis(t testing.TB, lines ...string) *RedisServer {
	return startRedis(t, append([]string{"appendonly yes", "appendfsync always", `save ""`}, lines...))
}

func startRedis(t testing.TB, lines []string, flags ...string) *RedisServer {
	dir, port := Dir(t), freePort(t)
	file := filepath.Join(dir, "redis.conf")
	require.NoError(t, os.WriteFile(file, []byte(strings.Join(append(lines, "bind 127.0.0.1", "port "+port, "dir "+dir), "\n")), 0o600))
	s := &RedisServer{Address: "127.0.0.1:" + port, t: t, args: append([]string{file}, flags...)}
	s.Client = redis.NewClient(&redis.Options{Addr: s.Address})
	t.Cleanup(func() {
		s.Kill()
		_ = s.Close()
	})
	s.Start()
	return s
}

// Start restarts a killed server with its data.
func (s *RedisServer) Start() {
	s.process = exec.Command("redis-server", s.args...)
	require.NoError(s.t, s.process.Start())
	s.await(func() bool { return s.Ping(s.t.Context()).Err() == nil })
}

// Kill kills the server.
func (s *RedisServer) Kill() {
	_ = s.process.Process.Kill()
	_ = s.process.Wait()
}

// Hang stops the server, which keeps its connections open, until resume is called.
func (s *RedisServer) Hang() (resume func()) {
	require.NoError(s.t, s.process.Process.Signal(syscall.SIGSTOP))
	return func() { require.NoError(s.t, s.process.Process.Signal(syscall.SIGCONT)) }
}

// Settings returns the settings that connect to the server.
func (s *RedisServer) Settings() config.Redis {
	return config.Redis{URL: "redis://" + s.Address, Mode: "standalone"}
}

func (s *RedisServer) await(ready func() bool) {
	require.Eventually(s.t, ready, time.Minute, 20*time.Millisecond)
}

// RedisSentinel starts a master, a replica and a sentinel.
func RedisSentinel(t testing.TB) (settings config.Redis, master *RedisServer) {
	master = StartRedis(t, "repl-diskless-sync-delay 0")
	at := strings.Replace(master.Address, ":", " ", 1)
	replica := StartRedis(t, "replicaof "+at)
	replica.await(func() bool { return replica.InfoMap(t.Context()).Item("Replication", "master_link_status") == "up" })
	sentinel := startRedis(t, []string{"sentinel monitor main " + at + " 1", "sentinel down-after-milliseconds main 1500"}, "--sentinel")
	sentinel.await(func() bool {
		replicas := fmt.Sprint(sentinel.Do(t.Context(), "SENTINEL", "replicas", "main").Val())
		return strings.Contains(replicas, "master-link-status:ok")
	})
	return config.Redis{URL: "redis://" + sentinel.Address + "?master_name=main", Mode: "sentinel"}, master
}

// RedisCluster starts a cluster of three masters. lines are added to their configuration.
func RedisCluster(t testing.TB, lines ...string) (settings config.Redis, masters []*RedisServer) {
	create := []string{"--cluster-yes", "--cluster", "create"}
	for range 3 {
		master := StartRedis(t, append([]string{"cluster-enabled yes", "cluster-port " + freePort(t)}, lines...)...)
		masters, create = append(masters, master), append(create, master.Address)
	}
	Run(t, "redis-cli", create...)
	for _, master := range masters {
		master.await(func() bool { return strings.Contains(master.ClusterInfo(t.Context()).Val(), "cluster_state:ok") })
	}
	return config.Redis{URL: "redis://" + masters[0].Address + "?addr=" + masters[1].Address, Mode: "cluster"}, masters
}
