package main

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/testbed"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/extent"
)

const (
	page = 4096
	mib  = 1 << 20
	// The services run as nobody, in a group of their own.
	nobody = 65534
)

type local = snapshotterv1.LocalImage

// stack is the real services and plugins, beside a btrfs volume.
type stack struct {
	t                   testing.TB
	dir, volume, bucket string
	redis               string
	credentials         *exec.Cmd
	hosts               int
	*host
}

// host is one snapshotter.
type host struct {
	snapshotterv1.SnapshotterServiceClient
	process *exec.Cmd
}

func newStack(t testing.TB, volume string) *stack {
	return newStackWithBucket(t, volume, testbed.Dir(t))
}

func newStackWithBucket(t testing.TB, volume, bucket string) *stack {
	s := &stack{t: t, dir: testbed.Dir(t), volume: volume, bucket: bucket, redis: testbed.Redis(t)}
	socket := strings.TrimPrefix(s.redis, "unix://")
	for _, dir := range []string{s.dir, bucket, volume, socket} {
		require.NoError(t, os.Chown(dir, nobody, nobody))
		if parent := filepath.Dir(dir); parent != filepath.Clean(os.TempDir()) {
			require.NoError(t, os.Chmod(parent, 0o755))
		}
	}
	// The checkout may be where only root can go.
	for _, name := range []string{"snapshotter", "credentials", "storage-local", "vault-local"} {
		testbed.Run(t, "install", testbed.Bin(t, "coppice-"+name), s.dir)
	}
	s.host = s.addHost()
	s.credentials = s.start("credentials")
	return s
}

func (s *stack) start(service string) *exec.Cmd {
	config := filepath.Join(s.dir, fmt.Sprint(service, s.hosts, ".yaml"))
	require.NoError(s.t, os.WriteFile(config, fmt.Appendf(nil, `
snapshotter: {listen: "unix:%[1]s/%[2]d.sock", state_dir: "%[1]s/%[2]d", storage: {name: local, settings: {dir: "%[3]s"}}}
credentials: {listen: "unix:%[1]s/credentials.sock", state_dir: "%[1]s"}
redis: {url: "%[4]s"}
`, s.dir, s.hosts, s.bucket, s.redis), 0o644))
	require.NoError(s.t, os.Chown(config, nobody, nobody))
	process := exec.Command(filepath.Join(s.dir, "coppice-"+service), "--config", config)
	process.Env = []string{"TMPDIR=" + s.dir}
	process.Stderr = s.t.Output()
	process.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	require.NoError(s.t, process.Start())
	s.t.Cleanup(func() { kill(process) })
	return process
}

func kill(process *exec.Cmd) {
	_ = process.Process.Kill()
	_ = process.Wait()
}

// addHost starts a snapshotter that knows nothing but the bucket.
func (s *stack) addHost() *host {
	s.hosts++
	process := s.start("snapshotter")
	conn, err := rpc.Dial(fmt.Sprintf("unix:%s/%d.sock", s.dir, s.hosts))
	require.NoError(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	defer cancel()
	_, err = grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{}, grpc.WaitForReady(true))
	require.NoError(s.t, err)
	return &host{snapshotterv1.NewSnapshotterServiceClient(conn), process}
}

func (s *stack) restart() {
	kill(s.process)
	s.host = s.addHost()
}

// counter reads a number from a file of the snapshotter's under /proc.
func (s *stack) counter(file, name string) int64 {
	content, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", s.process.Process.Pid, file))
	require.NoError(s.t, err)
	value, err := strconv.ParseInt(string(regexp.MustCompile(name + `:\s+(\d+)`).FindSubmatch(content)[1]), 10, 64)
	require.NoError(s.t, err)
	return value
}

// image makes an empty directory for an image.
func (s *stack) image(organisation, name string) *local {
	dir, err := os.MkdirTemp(s.volume, "")
	require.NoError(s.t, err)
	require.NoError(s.t, os.Chown(dir, 0, nobody))
	require.NoError(s.t, os.Chmod(dir, 0o770))
	return &local{Ref: &snapshotterv1.ImageRef{Organisation: organisation, Name: name}, Dir: dir}
}

// imageOf makes an image whose disk holds data.
func (s *stack) imageOf(organisation, name string, data []byte) *local {
	image := s.image(organisation, name)
	s.write(image, "disk.ext4", 0, data)
	return image
}

// clone makes an image that shares the blocks of another.
func (s *stack) clone(parent *local, organisation, name string) *local {
	image := s.image(organisation, name)
	testbed.Run(s.t, "cp", "-a", "--reflink=always", parent.GetDir()+"/.", image.GetDir())
	return image
}

func (s *stack) write(image *local, name string, offset int64, data []byte) {
	path := filepath.Join(image.GetDir(), name)
	require.NoError(s.t, os.MkdirAll(filepath.Dir(path), 0o755))
	file, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY, 0o644)
	require.NoError(s.t, err)
	defer file.Close()
	require.NoError(s.t, os.Chmod(path, 0o644))
	if dir := filepath.Dir(path); dir != image.GetDir() {
		require.NoError(s.t, os.Chmod(dir, 0o755))
	}
	_, err = file.WriteAt(data, offset)
	require.NoError(s.t, err)
}

func (s *stack) resize(image *local, size int64) {
	require.NoError(s.t, os.Truncate(filepath.Join(image.GetDir(), "disk.ext4"), size))
}

func (s *stack) tryStore(image *local, relatives ...*local) (int, error) {
	response, err := s.Store(s.t.Context(), &snapshotterv1.StoreRequest{Image: image, Relatives: relatives})
	return int(response.GetUploadedBytes()), err
}

func (s *stack) store(image *local, relatives ...*local) int {
	s.t.Helper()
	uploaded, err := s.tryStore(image, relatives...)
	require.NoError(s.t, err)
	return uploaded
}

func (s *stack) tryFetch(image *local, relatives ...*local) (*local, int, error) {
	fetched := s.image(image.GetRef().GetOrganisation(), image.GetRef().GetName())
	response, err := s.Fetch(s.t.Context(), &snapshotterv1.FetchRequest{Image: fetched, Relatives: relatives})
	return fetched, int(response.GetDownloadedBytes()), err
}

// fetch also checks that what comes back is what image holds.
func (s *stack) fetch(image *local, relatives ...*local) (*local, int) {
	s.t.Helper()
	fetched, downloaded, err := s.tryFetch(image, relatives...)
	require.NoError(s.t, err)
	require.NoError(s.t, compare(image.GetDir(), fetched.GetDir()))
	return fetched, downloaded
}

func (s *stack) remove(organisation, name string) {
	_, err := s.Delete(s.t.Context(), &snapshotterv1.DeleteRequest{Ref: &snapshotterv1.ImageRef{Organisation: organisation, Name: name}})
	require.NoError(s.t, err)
}

// objects returns the paths of the bucket's objects that match a pattern.
func (s *stack) objects(pattern string) []string {
	paths, err := filepath.Glob(filepath.Join(s.bucket, pattern))
	require.NoError(s.t, err)
	return paths
}

func (s *stack) awaitPacks(count int) {
	s.t.Helper()
	require.Eventually(s.t, func() bool { return len(s.objects("packs/*/*")) == 2*count }, time.Minute, 20*time.Millisecond)
}

func requireCode(t testing.TB, code codes.Code, err error) {
	t.Helper()
	require.Equal(t, code, status.Code(err), "%v", err)
}

func random(seed uint64, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(data)
	return data
}

// compare is diff -r that skips what is a hole on both sides.
func compare(want, got string) error {
	var listings [2]strings.Builder
	for i, dirs := range [][2]string{{want, got}, {got, want}} {
		if err := fs.WalkDir(os.DirFS(dirs[0]), ".", func(name string, entry fs.DirEntry, err error) error {
			if fmt.Fprintln(&listings[i], name); err != nil || entry.IsDir() {
				return err
			}
			info, err := entry.Info()
			if err != nil {
				return err
			}
			fmt.Fprintln(&listings[i], info.Size())
			return compareData(filepath.Join(dirs[0], name), filepath.Join(dirs[1], name))
		}); err != nil {
			return err
		}
	}
	if listings[0].String() != listings[1].String() {
		return fmt.Errorf("want\n%sgot\n%s", &listings[0], &listings[1])
	}
	return nil
}

func compareData(first, second string) error {
	a, err := os.Open(first)
	if err != nil {
		return err
	}
	defer a.Close()
	b, err := os.Open(second)
	if err != nil {
		return err
	}
	defer b.Close()
	x, y := make([]byte, mib), make([]byte, mib)
	for at := int64(0); ; {
		span, err := extent.NextData(a, at)
		if err != nil || span.Start == span.End {
			return err
		}
		for at = span.Start; at < span.End; {
			n, _ := a.ReadAt(x[:min(mib, span.End-at)], at)
			if m, _ := b.ReadAt(y[:n], at); n == 0 || !bytes.Equal(x[:n], y[:m]) {
				return fmt.Errorf("%s and %s differ within a MiB of byte %d", first, second, at)
			}
			at += int64(n)
		}
	}
}
