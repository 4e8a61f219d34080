// Package testbed provides the real programs, servers and filesystems that tests run against. A
// test fails if one is missing; `make test` installs them all.
package testbed

import (
	"bytes"
	"cmp"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/baseimage"
)

// T is the part of testing.TB that a conformance suite needs, so that it can also run outside a test.
type T interface {
	require.TestingT
	Helper()
	Cleanup(func())
}

// Bin returns the path of a program that `make build` made.
func Bin(t testing.TB, name string) string {
	t.Helper()
	_, source, _, _ := runtime.Caller(0)
	path := filepath.Join(cmp.Or(os.Getenv("COPPICE_TEST_BIN"), filepath.Join(filepath.Dir(source), "..", "..", "bin")), name)
	require.FileExists(t, path, "run `make build` first")
	return path
}

// Dir returns a temporary directory with a path short enough for Unix sockets.
func Dir(t T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "cop")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	return dir
}

// Run runs a program and returns its output.
func Run(t T, name string, args ...string) string {
	t.Helper()
	output, err := exec.Command(name, args...).CombinedOutput()
	require.NoError(t, err, "%s %v: %s", name, args, output)
	return string(output)
}

// Btrfs returns the root of a new btrfs filesystem of a size such as "20G".
func Btrfs(t T, size string) string {
	t.Helper()
	dir := Dir(t)
	image, root := filepath.Join(dir, "image"), filepath.Join(dir, "v")
	require.NoError(t, os.Mkdir(root, 0o755))
	Run(t, "truncate", "--size", size, image)
	Run(t, "mkfs.btrfs", "--quiet", "--metadata", "single", image)
	Run(t, "mount", "-o", "loop,noatime", image, root)
	t.Cleanup(func() { Run(t, "umount", "--lazy", root) })
	return root
}

// BaseImage returns the base template's image, which must not be written to.
func BaseImage(t testing.TB) string {
	t.Helper()
	var log bytes.Buffer
	path, err := baseimage.Ensure(t.Context(), baseimage.CacheDir, &log)
	require.NoError(t, err, "%s", &log)
	return path
}

// Redis starts a Redis server and returns its URL.
func Redis(t testing.TB) string {
	t.Helper()
	dir := Dir(t)
	socket := filepath.Join(dir, "redis.sock")
	server := exec.Command("redis-server", "--port", "0", "--unixsocket", socket, "--dir", dir, "--save", "")
	require.NoError(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	})
	require.Eventually(t, func() bool {
		conn, err := net.Dial("unix", socket)
		return err == nil && conn.Close() == nil
	}, 30*time.Second, 5*time.Millisecond)
	return "unix://" + socket
}
