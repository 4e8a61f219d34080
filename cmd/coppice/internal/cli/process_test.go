package cli

import (
	"context"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/metadata"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestExecExitsAsTheCommandDoes(t *testing.T) {
	f := newFake(t)
	for line, want := range map[string]outcome{
		"exec s1 -- fail":                    {3, "fail", "failed"},
		"exec s1 grep -i -- x":               {0, "grep -i -- x", ""},
		"exec s1 --timeout 1s -- late --x":   {124, "late --x", "timeout"},
		"exec --user root s1 -- hog":         {137, "hog", "out of memory"},
		"exec s1 -- gap":                     {125, "gap", "9 bytes of standard output"},
		"exec s1 -- lie":                     {125, "lie", "impossible"},
		"run --memory 1G --cwd / -- fail -x": {3, "fail -x", "failed"},
	} {
		got := f.run(line)
		assert.Equal(t, want.code, got.code, line)
		assert.Equal(t, want.stdout, got.stdout, line)
		assert.Contains(t, got.stderr, want.stderr, line)
	}
}

// StartProcess names the process after the call's reason.
func (*fake) StartProcess(ctx context.Context, _ *coppicev1.StartProcessRequest) (*coppicev1.StartProcessResponse, error) {
	reasons := metadata.ValueFromIncomingContext(ctx, "coppice-reason-bin")
	return &coppicev1.StartProcessResponse{Process: &coppicev1.Process{Id: strings.Join(reasons, ",")}}, nil
}

func TestExecSendsItsReasonFromEitherSideOfTheID(t *testing.T) {
	f := newFake(t)
	for _, line := range []string{"exec -d --reason why s1 -- true", "exec -d s1 --reason why -- true"} {
		assert.Equal(t, outcome{stdout: "why\n"}, f.run(line), line)
	}
}

func TestRunForwardsSignalsAndDeletes(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		f := newFake(t)
		cmd := f.command("run -- sleep")
		require.NoError(t, cmd.Start())
		await[*coppicev1.RunProcessRequest](f)
		require.NoError(t, cmd.Process.Signal(sig))
		assert.EqualValues(t, sig, await[*coppicev1.SignalProcessRequest](f).GetSignal())
		assert.Equal(t, 128+int(sig), wait(cmd))
		await[*coppicev1.DeleteSessionRequest](f)
	}
}

func TestRunInterruptedWhileCreatingDeletes(t *testing.T) {
	f := newFake(t)
	cmd := f.command("run --name slow -- sleep")
	require.NoError(t, cmd.Start())
	await[*coppicev1.CreateSessionRequest](f)
	require.NoError(t, cmd.Process.Signal(syscall.SIGINT))
	close(f.mayProceed)
	assert.Equal(t, 130, wait(cmd))
	await[*coppicev1.DeleteSessionRequest](f)
}

func TestThirdSignalKills(t *testing.T) {
	f := newFake(t)
	cmd := f.command("exec s1 -- deaf")
	require.NoError(t, cmd.Start())
	await[*coppicev1.RunProcessRequest](f)
	for _, want := range []uint32{15, 15, 9} {
		require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
		assert.Equal(t, want, await[*coppicev1.SignalProcessRequest](f).GetSignal())
	}
	assert.Equal(t, 137, wait(cmd))
}

func TestClosedPipeHangsUpOnTheCommand(t *testing.T) {
	f := newFake(t)
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer w.Close()
	require.NoError(t, r.Close())
	cmd := f.command("exec s1 -- deaf")
	cmd.Stdout = w
	require.NoError(t, cmd.Start())
	assert.Equal(t, 141, wait(cmd))
	assert.EqualValues(t, syscall.SIGHUP, await[*coppicev1.SignalProcessRequest](f).GetSignal())
}

func TestTerminalIsRawAndResizedThenRestored(t *testing.T) {
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	require.NoError(t, err)
	defer keyboard.Close()
	fd := int(keyboard.Fd())
	require.NoError(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	require.NoError(t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(t, err)
	defer terminal.Close()
	require.NoError(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Col: 100, Row: 30}))

	f := newFake(t)
	cmd := f.command("exec -t s1 -- sleep")
	cmd.Stdin, cmd.Stdout, cmd.SysProcAttr = terminal, terminal, &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, cmd.Start())
	assert.EqualValues(t, 100, await[*coppicev1.RunProcessRequest](f).GetCommand().GetTerminal().GetColumns())
	_, err = keyboard.Read(make([]byte, 100)) // output comes only once it is raw
	require.NoError(t, err)

	_, err = keyboard.WriteString("\x03")
	require.NoError(t, err)
	assert.Equal(t, "\x03", string(await[*coppicev1.WriteInputRequest](f).GetData()))
	require.NoError(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Col: 50, Row: 20}))
	assert.EqualValues(t, 50, await[*coppicev1.ResizeTerminalRequest](f).GetSize().GetColumns())

	f.signals <- 1
	assert.Equal(t, 129, wait(cmd))
	settings, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	require.NoError(t, err)
	assert.NotZero(t, settings.Lflag&unix.ECHO)
}
