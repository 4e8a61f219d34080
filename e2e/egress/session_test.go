package egress

import (
	"fmt"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// session is a session that is deleted when the test ends.
type session struct {
	*rig
	id string
}

// create runs `coppice create`.
func (r *rig) create(flags ...string) session {
	r.t.Helper()
	return r.adopt(r.coppice(append([]string{"create"}, flags...)...))
}

func (r *rig) adopt(id string) session {
	r.t.Cleanup(func() {
		if _, err := r.Sessions.DeleteSession(r.ctx, &v1.DeleteSessionRequest{Session: id}); status.Code(err) != codes.NotFound {
			assert.NoError(r.t, err, "delete %s", id)
		}
	})
	return session{r, id}
}

func (s session) fork() session {
	s.t.Helper()
	return s.adopt(s.coppice("fork", s.id))
}

func bash(script string) *v1.Command {
	return &v1.Command{Args: []string{"bash", "-e", "-o", "pipefail", "-c", script}}
}

// try runs a script until it ends or a command fails, and returns its combined output, trimmed.
func (s session) try(script string) (output string, code int) {
	s.t.Helper()
	var both strings.Builder
	result, err := s.Run(s.ctx, s.id, bash(script), client.Streams{Stdout: &both, Stderr: &both})
	require.NoError(s.t, err, script)
	return strings.TrimSpace(both.String()), int(result.Exit.GetCode())
}

// sh runs a script that must succeed.
func (s session) sh(script string) string {
	s.t.Helper()
	output, code := s.try(script)
	require.Zero(s.t, code, "%s\n%s", script, output)
	return output
}

// await repeats a script until its output contains want, and returns the output.
func (s session) await(script, want string) (output string) {
	s.t.Helper()
	require.NoError(s.t, stack.Eventually(s.ctx, eventuallyTimeout, func() error {
		if output, _ = s.try(script); !strings.Contains(output, want) {
			return fmt.Errorf("%s\nprinted %q, and not %q", script, output, want)
		}
		return nil
	}))
	return output
}

// write makes a file in the home directory.
func (s session) write(name, content string) {
	s.t.Helper()
	result, err := s.Run(s.ctx, s.id, bash("cat >"+name), client.Streams{Stdin: strings.NewReader(content)})
	require.NoError(s.t, err)
	require.Zero(s.t, result.Exit.GetCode())
}
