package builder

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/buildtask"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// maxOutput is how much is kept of what the builder's own commands print, since the guest may print anything.
const maxOutput = 8 << 10

type limitedOutput []byte

func (o *limitedOutput) Write(p []byte) (int, error) {
	*o = append(*o, p[:min(len(p), maxOutput-len(*o))]...)
	return len(p), nil
}

// output runs a command of the builder's own, as root. If that fails, the error is what it has said.
func (s *Stage) output(ctx context.Context, args ...string) (string, error) {
	var stdout, stderr limitedOutput
	result, err := s.b.Client.Run(ctx, s.session, &coppicev1.Command{Args: args, User: root, Cwd: "/"}, client.Streams{Stdout: &stdout, Stderr: &stderr})
	if said := strings.TrimSpace(string(stderr)); result.Exit.GetCode() != 0 && said != "" {
		return "", errors.New(said)
	}
	return strings.TrimSpace(string(stdout)), cmp.Or(err, exitError(result.Exit))
}

// runTask has the guest daemon's program do a task in the stage's session, and returns its output.
func (s *Stage) runTask(ctx context.Context, task buildtask.Task) (string, error) {
	encoded, err := json.Marshal(task)
	if err != nil {
		return "", err
	}
	return s.output(ctx, buildtask.Program, "--"+buildtask.Flag, string(encoded))
}
