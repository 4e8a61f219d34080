package e2e

import (
	"bufio"
	"errors"
	"io"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestPromise7ATimeoutEndsWhenItsCommandExits(t *testing.T) {
	s := shared(t).create()
	timeout := stack.Scaled(3 * time.Second).String()
	s.cli("exec", "--timeout", timeout, s.id, "--", "sh", "-c", "setsid sleep 1001 >/dev/null 2>&1 & sleep 1002 &")

	// By the time that a later timeout of the same length has passed, the first would have.
	code, _, _ := outcome(t, s.Command(s.ctx, "exec", "--timeout", timeout, s.id, "--", "sleep", "1000"))
	assert.Equal(t, 124, code)
	assert.Equal(t, "2", s.sh("pgrep -cf '^sleep 100[12]$' || true"))
}

func TestPromise7OutputOfDescendantsIsKept(t *testing.T) {
	s := shared(t).create()
	assert.Equal(t, "ok", s.cli("exec", s.id, "--", "bash", "-c", "exec > >(tee log) 2>&1; echo ok"))

	var output strings.Builder
	result, err := s.Run(s.ctx, s.id, bash("(until [ -e go ]; do sleep .01; done; echo late; sleep 1000) & echo early"), client.Streams{Stdout: &output})
	require.NoError(t, err)
	assert.Equal(t, "early\n", output.String())
	s.suspend()
	s.sh("touch go")
	s.eventually(func(c *assert.CollectT) {
		assert.Equal(c, "early\nlate", s.cli("attach", s.id, result.Process.GetId()))
	})
}

func TestPromise7AClosedPipeSparesWhatAnExitedCommandStarted(t *testing.T) {
	s := shared(t).create()
	const script = "(while kill -0 $$ 2>/dev/null; do sleep .01; done; sleep .15; exec yes) &"
	cmd := s.Command(s.ctx, "exec", s.id, "--", "bash", "-c", script)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	_, _ = bufio.NewReader(output).ReadString('\n') // On a slow machine, exec ends first.
	require.NoError(t, output.Close())
	_ = cmd.Wait()
	s.awaitScript("pkill -x yes")
}

func TestPromise7AHangUpSparesDaemons(t *testing.T) {
	s := shared(t).create()
	shell := bash("setsid sleep 1001 & sleep 1002; true")
	shell.Terminal = &v1.TerminalSize{}
	process := s.start(shell)
	s.awaitScript(`test "$(pgrep -cx sleep)" = 2`)
	s.must(s.Processes.SignalProcess(s.ctx, &v1.SignalProcessRequest{Session: s.id, ProcessId: process, Signal: uint32(syscall.SIGHUP)}))
	s.awaitScript(`test "$(pgrep -ax sleep | cut -d' ' -f3)" = 1001`)
}

func TestPromise7ASlowFilterFinishesAndAServerThatWritesOnIsNamed(t *testing.T) {
	s := shared(t).create()
	code, stdout, stderr := s.runCLI("exec", s.id, "--", "bash", "-c", `exec > >(while read -r line; do sleep .1; echo "$line"; done); seq 20`)
	assert.Equal(t, []any{0, 20, ""}, []any{code, len(strings.Fields(stdout)), stderr})

	_, _, stderr = s.runCLI("exec", s.id, "--", "bash", "-c", "yes &")
	assert.Regexp(t, "still writing.*coppice attach", stderr)
}

func TestPromise7AProcessThatWaitsToOpenANamedPipeOutlastsPauses(t *testing.T) {
	s := shared(t).create()
	s.sh("mkfifo pipe; cat pipe >got 2>&1 &")
	s.awaitScript(`grep -q 'State:.S' /proc/$(pgrep -x cat)/status`)
	s.cli("inspect", s.id)
	s.awaitScript(`grep -q 'State:.S' /proc/$(pgrep -x cat)/status`)
	s.snapshot(full)
	s.snapshot(full)
	s.pause()
	s.resume()
	s.suspend()
	s.sh("pgrep -x cat && echo sent >pipe")
	s.awaitScript("grep -x sent got")
}

func TestPromise7LosingItsCallerSparesACommandsDaemons(t *testing.T) {
	// A shell has its background jobs ignore SIGINT, and a real daemon does not.
	const daemon = "setsid env --default-signal sleep 1001 >/dev/null 2>&1 & until pgrep -f '^sleep 1001' >/dev/null; do sleep .01; done; "
	for name, leave := range map[string]func(*exec.Cmd, io.Closer) error{
		"a closed pipe": func(_ *exec.Cmd, output io.Closer) error { return output.Close() },
		"Ctrl-C":        func(cmd *exec.Cmd, _ io.Closer) error { return cmd.Process.Signal(syscall.SIGINT) },
	} {
		t.Run(name, func(t *testing.T) {
			s := shared(t).create()
			cmd := s.Command(s.ctx, "exec", s.id, "--", "bash", "-c", daemon+"while echo more; do sleep .05; done")
			output, err := cmd.StdoutPipe()
			require.NoError(t, err)
			require.NoError(t, cmd.Start())
			_, err = bufio.NewReader(output).ReadString('\n')
			require.NoError(t, errors.Join(err, leave(cmd, output)))
			assert.Error(t, cmd.Wait())
			s.awaitScript("! pgrep -f 'while ech[o] more'")
			s.sh("pgrep -f '^sleep 1001'")
		})
	}
}

func TestPromise7ClosingAShellsTerminalSparesItsDaemons(t *testing.T) {
	s := shared(t).create()
	cmd := s.Command(s.ctx, "shell", s.id)
	terminal, err := pty.Start(cmd)
	require.NoError(t, err)
	go func() { _, _ = io.Copy(io.Discard, terminal) }()
	_, err = terminal.WriteString("nohup sleep 1001 & setsid sleep 1002; sleep 1003 & disown; sleep 1004\n")
	require.NoError(t, err)
	s.awaitScript(`test "$(pgrep -cx sleep)" = 4`)
	require.NoError(t, errors.Join(terminal.Close(), cmd.Process.Signal(syscall.SIGHUP)))
	_ = cmd.Wait() // Its code depends on whether the signal or the closed terminal came first.
	s.awaitScript(`! pgrep -f '^sleep 1004'`)
	assert.Equal(t, "3", s.sh("pgrep -cx sleep"))
}
