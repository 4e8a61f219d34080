package main

import (
	"context"
	"crypto/rand"
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/cgroup"
	"github.com/coppice/coppice/internal/pluginhost"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/sandboxnet"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/plugins/isolation"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	guestMemory    = 256 << 20
	guestProcesses = 64
	testTimeout    = 3 * time.Minute
)

// host runs the built daemon in real gVisor sandboxes, as a node would.
type host struct {
	volume, image string
	cgroups       *cgroup.Tree
	driver        isolationv1.IsolationServiceClient
}

func newID() string { return strings.ToLower(rand.Text()[:20]) }

func newHost(t testing.TB) *host {
	h := &host{volume: testbed.Btrfs(t, "10G")}
	h.image = filepath.Join(h.volume, "image")
	testbed.Run(t, "cp", "--sparse=always", "--no-preserve=mode", testbed.BaseImage(t), h.image)
	var err error
	h.cgroups, err = cgroup.Open("coppice-test-" + newID())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, h.cgroups.RemoveTree()) })
	plugin, err := pluginhost.Start(pluginhost.Spec{
		Contract: isolation.Contract, Path: testbed.Bin(t, "coppice-isolation-gvisor"), StateDir: filepath.Join(h.volume, "state"),
	})
	require.NoError(t, err)
	t.Cleanup(plugin.Close)
	h.driver = isolationv1.NewIsolationServiceClient(plugin)
	return h
}

func (h *host) clone(t testing.TB, image string) string {
	clone := filepath.Join(h.volume, newID())
	testbed.Run(t, "cp", "--reflink=always", image, clone)
	return clone
}

type sandbox struct {
	*host
	guestv1.WorkServiceClient
	t        testing.TB
	ctx      context.Context
	id, disk string
	handle   *isolationv1.Handle
	control  guestv1.ControlServiceClient
}

// start boots a clone of image, or restores checkpoint on it, and binds it.
func (h *host) start(t testing.TB, image, checkpoint string) *sandbox {
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	t.Cleanup(cancel)
	s := &sandbox{host: h, t: t, ctx: ctx, id: newID(), disk: h.clone(t, image)}
	cgroupDirs, err := h.cgroups.Create(s.id, cgroup.Limits{CPUs: 2, MemoryBytes: guestMemory + 256<<20, Processes: 4*guestProcesses + 512})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, h.cgroups.Remove(s.id)) })
	slot := testbed.Dir(t)
	network, err := sandboxnet.CreateSlot(slot, isolationv1.NetworkDevice_NETWORK_DEVICE_VETH)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, sandboxnet.RemoveSlot(slot)) })

	socket := filepath.Join(testbed.Dir(t), "guest.sock")
	listener, err := net.Listen("unix", socket)
	require.NoError(t, err)
	conn, err := rpc.Dial("passthrough:///guest", grpc.WithDefaultCallOptions(grpc.WaitForReady(true)),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return listener.Accept() }))
	require.NoError(t, err)
	s.WorkServiceClient, s.control = guestv1.NewWorkServiceClient(conn), guestv1.NewControlServiceClient(conn)
	t.Cleanup(func() {
		_, err := h.driver.Destroy(context.Background(), &isolationv1.DestroyRequest{SandboxId: s.id})
		assert.NoError(t, err)
		_ = listener.Close()
		_ = conn.Close()
	})

	started, err := h.driver.Start(ctx, &isolationv1.StartRequest{
		SandboxId: s.id, DiskPath: s.disk, Resources: &isolationv1.Resources{Cpus: 2, MemoryBytes: guestMemory}, Network: network,
		CgroupDirs: cgroupDirs, GuestPath: testbed.Bin(t, "coppice-guest"), ChannelPath: socket, CheckpointDir: checkpoint,
	})
	require.NoError(t, err)
	s.handle = started.GetHandle()
	s.bind(s.id)
	return s
}

func (s *sandbox) bind(name string) {
	request := &guestv1.BindRequest{
		SessionId: name, Time: timestamppb.Now(), Entropy: []byte(rand.Text()), User: "user", Continues: true,
		Env: map[string]string{"A": "session", "B": "session"}, MemoryBytes: guestMemory, MaxProcesses: guestProcesses,
	}
	_, err := s.control.Bind(s.ctx, request)
	for status.Code(err) == codes.Unavailable {
		_, err = s.control.Bind(s.ctx, request)
	}
	require.NoError(s.t, err)
}

func (s *sandbox) whilePaused(f func()) {
	_, err := s.driver.Pause(s.ctx, &isolationv1.PauseRequest{Handle: s.handle})
	require.NoError(s.t, err)
	f()
	_, err = s.driver.Resume(s.ctx, &isolationv1.ResumeRequest{Handle: s.handle})
	require.NoError(s.t, err)
}

type result struct {
	stdout, stderr []byte
	gap            uint64
	exit           *coppicev1.Exit
}

func (s *sandbox) read(request *guestv1.ReadOutputRequest) (r result, err error) {
	stream, err := s.ReadOutput(s.ctx, request)
	for err == nil && r.exit == nil {
		var step *guestv1.ReadOutputResponse
		step, err = stream.Recv()
		output := step.GetOutput()
		r.stdout, r.stderr = append(r.stdout, output.GetStdout()...), append(r.stderr, output.GetStderr()...)
		r.gap, r.exit = r.gap+output.GetGap().GetStdoutBytes(), output.GetExit()
	}
	return r, err
}

func shell(script string) *coppicev1.Command {
	return &coppicev1.Command{Args: []string{"bash", "-ec", script}}
}

func (s *sandbox) run(command *coppicev1.Command) result {
	s.t.Helper()
	r, err := s.read(&guestv1.ReadOutputRequest{Id: newID(), Start: command})
	require.NoError(s.t, err)
	return r
}

// sh runs a script that must succeed, and returns its trimmed output.
func (s *sandbox) sh(script string) string {
	s.t.Helper()
	r := s.run(shell(script))
	require.Zero(s.t, r.exit.GetCode(), "%s: %s%s", script, r.stdout, r.stderr)
	return strings.TrimSpace(string(r.stdout))
}

func (s *sandbox) spawn(command *coppicev1.Command) string {
	s.t.Helper()
	id := newID()
	_, err := s.StartProcess(s.ctx, &guestv1.StartProcessRequest{Id: id, Command: command})
	require.NoError(s.t, err)
	return id
}

func (s *sandbox) wait(id string) result {
	s.t.Helper()
	r, err := s.read(&guestv1.ReadOutputRequest{Id: id})
	require.NoError(s.t, err)
	return r
}

func (s *sandbox) signal(id string, signal uint32) {
	s.t.Helper()
	_, err := s.SignalProcess(s.ctx, &guestv1.SignalProcessRequest{Id: id, Signal: signal})
	require.NoError(s.t, err)
}

func (s *sandbox) until(what string, done func() bool) {
	s.t.Helper()
	for !done() {
		require.NoError(s.t, s.ctx.Err(), "waiting until %s", what)
		time.Sleep(10 * time.Millisecond)
	}
}

func (s *sandbox) untilSleepers(count string) {
	s.t.Helper()
	s.until(count+" sleep", func() bool { return s.sh("pgrep -cx sleep || true") == count })
}

func (s *sandbox) requireCode(want codes.Code, err error) {
	s.t.Helper()
	require.Equal(s.t, want, status.Code(err), "%v", err)
}

func TestInGVisor(t *testing.T) {
	h := newHost(t)
	for name, test := range map[string]func(*testing.T, *sandbox){
		"Identity": testIdentity, "BadCommands": testBadCommands, "Input": testInput, "Terminal": testTerminal,
		"Trees": testTrees, "Output": testOutput, "LateOutput": testLateOutput, "Checkpoint": testCheckpoint, "FrozenTimeout": testFrozenTimeout,
		"SpareSupplies": testSpareSupplies, "ForkBomb": testForkBomb, "OutOfMemory": testOutOfMemory, "FullDisk": testFullDisk,
		"Files": testFiles, "Transfers": testTransfers, "Archives": testArchives, "PendingWork": testPendingWork,
		"CommitAfterCrash": testCommitAfterCrash,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, h.start(t, h.image, ""))
		})
	}
}

func BenchmarkInGVisor(b *testing.B) {
	h := newHost(b)
	s := h.start(b, h.image, "")
	b.Run("Bind", func(b *testing.B) {
		for b.Loop() {
			s.bind(newID())
		}
	})
	b.Run("Exec", func(b *testing.B) {
		for b.Loop() {
			s.run(&coppicev1.Command{Args: []string{"true"}})
		}
	})
	b.Run("Output", func(b *testing.B) {
		b.SetBytes(256 << 20)
		for b.Loop() {
			stream, err := s.ReadOutput(s.ctx, &guestv1.ReadOutputRequest{Id: newID(), Start: shell("dd if=/dev/zero bs=128k count=2048")})
			for err == nil {
				_, err = stream.Recv()
			}
			require.EqualError(b, err, "EOF")
		}
	})
	b.Run("Upload", func(b *testing.B) {
		data := make([]byte, 64<<20)
		b.SetBytes(int64(len(data)))
		for b.Loop() {
			require.NoError(b, s.upload(&guestv1.OpenUploadRequest{Location: at("big")}, data))
		}
	})
}
