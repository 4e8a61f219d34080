package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cavaliergopher/cpio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/guestnet"
	"github.com/coppice/coppice/internal/testbed"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// bootTime is much longer than a boot takes, so that only a hang exceeds it.
const bootTime = 5 * time.Minute

// The driver's kernel, initrd and command line boot under plain QEMU, which needs
// neither Firecracker nor KVM.
func TestGuestBoots(t *testing.T) {
	ctx, conn := bootUnderQEMU(t, testbed.BaseImage(t), 256, bootTime)
	then := time.Date(2040, 1, 1, 0, 0, 0, 0, time.UTC)
	_, err := guestv1.NewControlServiceClient(conn).Bind(ctx, &guestv1.BindRequest{
		SessionId: "booted", Time: timestamppb.New(then), Entropy: []byte(rand.Text() + rand.Text()), MemoryBytes: 256 << 20, MaxProcesses: 64,
	}, grpc.WaitForReady(true))
	require.NoError(t, err)

	run := func(command *coppicev1.Command) (string, *coppicev1.Exit) { return runIn(ctx, t, conn, command) }
	for script, want := range map[string]string{
		"uname -n; date -u +%Y":                               "^booted\n2040$",
		"grep ' / ' /proc/mounts":                             "^/dev/vda / ext4 rw,noatime,noinit_itable",
		"cat /proc/net/route":                                 "eth0\t00000000\t01004064",
		"cat /proc/net/fib_trie":                              `(?s)100\.64\.0\.2.*127\.0\.0\.1`,
		"ls /sys/bus/virtio/drivers":                          "virtio_balloon",
		"echo shared >/dev/shm/a; cat /dev/fd/3 3</dev/shm/a": "^shared$",
		"sudo -n id -u":                                       "^0$",
		"unshare --user true && ulimit -Hn":                   "^1048576$",
		"cat /proc/sys/fs/file-max":                           "^9223372036854775807$",
	} {
		output, _ := run(&coppicev1.Command{Args: []string{"sh", "-ec", script}, User: "user"})
		assert.Regexp(t, want, output, script)
	}

	output, _ := run(&coppicev1.Command{Args: []string{"tty"}, User: "user", Terminal: &coppicev1.TerminalSize{Rows: 24, Columns: 80}})
	assert.Equal(t, "/dev/pts/0", output)
	_, exit := run(&coppicev1.Command{Args: []string{"dd", "if=/dev/zero", "of=/dev/null", "bs=240M", "count=1"}})
	assert.Equal(t, coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY, exit.GetReason())
	output, _ = run(&coppicev1.Command{Args: []string{"echo", "alive"}})
	assert.Equal(t, "alive", output)
}

func runIn(ctx context.Context, t *testing.T, conn *grpc.ClientConn, command *coppicev1.Command) (string, *coppicev1.Exit) {
	stream, err := guestv1.NewWorkServiceClient(conn).ReadOutput(ctx, &guestv1.ReadOutputRequest{Id: strings.ToLower(rand.Text()), Start: command})
	require.NoError(t, err)
	var output []byte
	for {
		step, err := stream.Recv()
		require.NoError(t, err)
		output = append(append(output, step.GetOutput().GetStdout()...), step.GetOutput().GetStderr()...)
		if exit := step.GetOutput().GetExit(); exit != nil {
			return strings.TrimSpace(string(output)), exit
		}
	}
}

// bootUnderQEMU returns the daemon's connection, and a context that ends with the machine.
func bootUnderQEMU(t *testing.T, disk string, mebibytes int, limit time.Duration) (context.Context, *grpc.ClientConn) {
	d, err := newDriver(t, kernelSettings(t))
	require.NoError(t, err)
	// The daemon's vsock connection is looped back to the relay.
	d.settings.ExtraModules = []string{"vsock_loopback"}
	// On a busy host, the kernel's calibration of its clock would fail.
	d.settings.KernelArgs = "rdinit=/relay tsc_early_khz=2000000"
	s := sandbox{dir: testbed.Dir(t)}
	files, err := d.bootFiles(s, &isolationv1.StartRequest{GuestPath: testbed.Bin(t, "coppice-guest")})
	require.NoError(t, err)
	appendRelay(t, files[jailInitrd])
	args, err := d.commandLine(&isolationv1.Network{GuestAddress: guestnet.Guest.String(), GatewayAddress: guestnet.Gateway.Addr().String()})
	require.NoError(t, err)
	listener, err := net.Listen("unix", s.path("channel"))
	require.NoError(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), limit)
	qemu := exec.CommandContext(ctx, "qemu-system-x86_64", append(strings.Fields(fmt.Sprintf(`
		-M microvm -accel tcg -cpu max -m %d -nodefaults -display none -no-reboot -serial stdio
		-drive id=disk,if=none,format=raw,snapshot=on,file=%s -device virtio-blk-device,drive=disk
		-netdev hubport,id=nowhere,hubid=0 -device virtio-net-device,netdev=nowhere
		-chardev socket,id=channel,path=%s -device virtio-serial-device -device virtserialport,chardev=channel,nr=1`,
		mebibytes, disk, s.path("channel"))),
		"-kernel", files[jailKernel], "-initrd", files[jailInitrd], "-append", args)...)
	var console bytes.Buffer
	qemu.Stdout, qemu.Stderr = &console, &console
	require.NoError(t, qemu.Start(), "`make test` installs QEMU")
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		defer cancel()
		_ = qemu.Wait()
	}()

	conn, err := grpc.NewClient("passthrough:///guest", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{MinConnectTimeout: bootTime}),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return listener.Accept() }))
	require.NoError(t, err)
	t.Cleanup(func() {
		<-ended
		assert.NoError(t, errors.Join(listener.Close(), conn.Close()))
		if t.Failed() {
			t.Log(console.String())
		}
	})
	return ctx, conn
}

// appendRelay adds a second archive, which the kernel unpacks over the first.
func appendRelay(t *testing.T, initrd string) {
	path := filepath.Join(t.TempDir(), "relay")
	testbed.Run(t, "env", "CGO_ENABLED=0", "go", "build", "-o", path, "./testdata/relay")
	relay, err := os.ReadFile(path)
	require.NoError(t, err)
	file, err := os.OpenFile(initrd, os.O_WRONLY|os.O_APPEND, 0)
	require.NoError(t, err)
	archive := cpio.NewWriter(file)
	require.NoError(t, archive.WriteHeader(&cpio.Header{Name: "relay", Mode: cpio.TypeReg | 0o755, Size: int64(len(relay))}))
	_, err = archive.Write(relay)
	require.NoError(t, errors.Join(err, archive.Close(), file.Close()))
}
