package e2e

import (
	_ "embed"
	"fmt"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

//go:embed testdata/unusual_states.py
var unusualStatesProgram string

// holdUnusualStates returns once a process holds each of the states that unusual_states.py names.
func (s session) holdUnusualStates(states ...string) {
	s.t.Helper()
	const script = `python3 -S -c "$1" "$0" >"$0.log" 2>&1; echo "exit $?" >>"$0.log"; touch "$0.ready" "$0.done"`
	for _, state := range states {
		s.start(&v1.Command{User: "root", Cwd: "/tmp", Args: []string{"sh", "-c", script, state, unusualStatesProgram}})
	}
	for _, state := range states {
		s.awaitScript(fmt.Sprintf("test -e /tmp/%s.ready", state))
		require.Empty(s.t, s.sh(fmt.Sprintf("cat /tmp/%s.log", state)), state)
	}
}

// checkUnusualStates has the processes check their states, and end.
func (s session) checkUnusualStates(states ...string) {
	s.t.Helper()
	s.sh("touch /tmp/check")
	for _, state := range states {
		s.awaitScript(fmt.Sprintf("test -e /tmp/%s.done", state))
		assert.Equal(s.t, "exit 0", s.sh(fmt.Sprintf("cat /tmp/%s.log", state)), state)
	}
	s.sh("rm /tmp/check")
}

func TestUnusualProcessStatesAreRestored(t *testing.T) {
	s := shared(t).create()
	states := []string{
		"deleted_files", "large_deleted_file", "deleted_program_and_directory", "deleted_hard_link", "deleted_pipe_in_memory",
		"deleted_socket_with_a_descriptor_in_flight", "lock_and_watch", "network_namespace",
	}
	s.holdUnusualStates(states...)
	s.fork(1)[0].checkUnusualStates(states...)
	s.checkUnusualStates(states...)
}

// A driver may refuse these, but must then say why and leave the session as it was.
func TestAStateIsRestoredOrRefusedByName(t *testing.T) {
	s := shared(t).createWith(&v1.CreateSessionRequest{Size: &v1.Size{DiskBytes: 2 * units.GiB}})
	for _, c := range []struct{ state, cause string }{
		{"deleted_pipe", `deleted named pipe "/tmp/deleted_pipe/p".*process \d+ \("python3"\)`},
		{"deleted_symbolic_link", `symbolic link.*"/tmp/deleted_symbolic_link/link"`},
		{"deleted_hard_link_to_another_directory", "hard link in another directory"},
		{"replaced_file_with_a_long_name", "nnn.*whose name is over"},
		{"connection_in_a_network_namespace", "TCP or UDP socket in a network namespace"},
		{"deleted_sparse_file_on_a_full_disk", "deleted files.*more of the session's disk"},
	} {
		s.holdUnusualStates(c.state)
		// The guest cannot be asked about its state once it is paused.
		for _, prepare := range []func(){func() {}, s.pause} {
			prepare()
			response, err := s.Sessions.ForkSession(s.ctx, &v1.ForkSessionRequest{Session: s.id, Count: 1})
			if err == nil {
				s.own(response.GetSessions()[0].GetId()).checkUnusualStates(c.state)
				continue
			}
			assert.Contains(t, []codes.Code{codes.FailedPrecondition, codes.ResourceExhausted}, status.Code(err), "%v", err)
			assert.Regexp(t, c.cause, status.Convert(err).Message())
		}
		s.checkUnusualStates(c.state)
	}
	s.snapshot(full)
}
