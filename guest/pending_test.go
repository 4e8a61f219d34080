package main

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	noWork    = coppicev1.AwakeReason_AWAKE_REASON_UNSPECIFIED
	timerWork = coppicev1.AwakeReason_AWAKE_REASON_TIMER
)

// python runs a statement in a process that can call listen to become a server.
func python(statement string) string {
	return fmt.Sprintf(`exec python3 -S -c '
import os, select, signal, socket, threading, time
listen = lambda: socket.create_server(("127.0.0.1", 8000))
def serve(server, timeout):
    while True: select.select([server], [], [], timeout)
%s'`, statement)
}

func (s *sandbox) pendingWork() *guestv1.FindPendingWorkResponse {
	s.t.Helper()
	found, err := s.control.FindPendingWork(s.ctx, &guestv1.FindPendingWorkRequest{})
	require.NoError(s.t, err)
	return found
}

func testPendingWork(t *testing.T, s *sandbox) {
	for _, c := range []struct {
		script   string
		terminal bool
		want     coppicev1.AwakeReason
	}{
		{"sleep 330 && true", false, timerWork},
		{"timeout 330 sleep infinity", false, timerWork},
		{"read -t 330", true, timerWork},
		{python("threading.Event().wait(330)"), false, timerWork},
		{python("select.epoll().poll(330)"), false, timerWork},
		{python("p = select.poll(); p.register(os.pipe()[0]); p.poll(330000)"), false, timerWork},
		{python("threading.Timer(330, print).start(); serve(listen(), 0.5)"), false, timerWork},
		{python("threading.Thread(target=time.sleep, args=[330]).start(); serve(listen(), 0.5)"), false, timerWork},
		{python("serve(listen(), 330)"), false, timerWork},
		{python("serve(listen(), 20)"), false, timerWork},
		{python("signal.signal(signal.SIGALRM, print); signal.alarm(330); os.read(os.pipe()[0], 1)"), false, timerWork},
		{python(`s = listen(); os.spawnlp(os.P_WAIT, "bash", "bash", "-c", "exec 3</dev/tcp/127.0.0.1/8000; read -u 3")`), false, coppicev1.AwakeReason_AWAKE_REASON_CONNECTION},
		{"sleep infinity; true", false, noWork},
		{"python3 -m http.server; true", false, noWork},
		{python("s = listen(); os.fork() or (s.close(), serve(os.pipe()[0], 300)); serve(s, 0.1)"), false, noWork},
		{python("p = select.poll(); p.register(os.pipe()[0]); p.poll()"), false, noWork},
		{python(`os.openpty(); s = socket.socket(socket.AF_UNIX); s.bind("tmux"); s.listen(); serve(s, 3600)`), false, noWork},
		{"exec bash -i", true, noWork},
		{"exec python3 -S", true, noWork},
	} {
		command := shell(c.script)
		if c.terminal {
			command.Terminal = &coppicev1.TerminalSize{}
		}
		id := s.spawn(command)
		// A program that is still starting counts as running. Once it has settled, the result must
		// not change, even though each check interrupts its system calls.
		var found *guestv1.FindPendingWorkResponse
		settled := func() bool {
			found = s.pendingWork()
			return found.GetReason() != coppicev1.AwakeReason_AWAKE_REASON_PROCESS
		}
		s.until(c.script+" settles", settled) // This check may have begun before a server listened.
		if c.want == noWork {
			// Startup can look like a timer, as when bash reads from a command in its rc file.
			s.until(c.script+" has started", func() bool { return s.pendingWork().GetReason() == noWork })
		}
		for range 2 {
			s.until(c.script+" settles", settled)
			assert.Equal(t, c.want, found.GetReason(), "%s\n%v", c.script, found)
		}
		s.signal(id, 9)
		assert.EqualValues(t, 137, s.wait(id).exit.GetCode(), "%s ended by itself", c.script)
		s.until("it is gone", func() bool {
			flushed, err := s.control.Flush(s.ctx, &guestv1.FlushRequest{})
			require.NoError(t, err)
			return flushed.GetAlone()
		})
	}

	// A job that runs many short processes must never count as idle.
	id := s.spawn(shell("while :; do sleep 0.01; done"))
	for range 20 {
		assert.NotEqual(t, noWork, s.pendingWork().GetReason())
	}
	s.signal(id, 9)
}
