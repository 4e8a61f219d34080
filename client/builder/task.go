package builder

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/buildtask"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// maxTaskOutput is how much is kept of what a task prints, since a step may have tampered with it.
const maxTaskOutput = 8 << 10

type taskOutput struct{ text []byte }

func (o *taskOutput) Write(p []byte) (int, error) {
	o.text = append(o.text, p[:min(len(p), maxTaskOutput-len(o.text))]...)
	return len(p), nil
}

// runTask has the guest daemon's program do a task in the stage's session, and returns its output.
func (s *Stage) runTask(ctx context.Context, task buildtask.Task) (string, error) {
	encoded, err := json.Marshal(task)
	if err != nil {
		return "", err
	}
	var output taskOutput
	command := &coppicev1.Command{Args: []string{buildtask.Program, "--" + buildtask.Flag, string(encoded)}, User: root, Cwd: "/"}
	result, err := s.b.Client.Run(ctx, s.session, command, client.Streams{Stdout: &output, Stderr: &output})
	switch said := strings.TrimSpace(string(output.text)); {
	case err != nil || result.Exit.GetCode() == 0:
		return said, err
	case strings.HasPrefix(said, "flag provided but not defined"):
		return "", errors.New("the node is of an earlier release, which cannot mount or download for a build: upgrade it")
	case said == "":
		return "", fmt.Errorf("%s ended with code %d", buildtask.Program, result.Exit.GetCode())
	default:
		return "", errors.New(said)
	}
}
