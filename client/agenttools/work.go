package agenttools

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxShown is how much of a file or an output one result contains.
	maxShown = 16 << 10
	// maxSaved is how much of a longer output is kept in a file.
	maxSaved       = 8 << 20
	defaultTimeout = 120
	// pauseLimit is how long a command waits for a session that somebody has paused. The
	// command's own timeout does not run during a pause.
	pauseLimit = 10 * time.Second
)

type runInput struct {
	target
	Command    string `json:"command" jsonschema:"the shell command"`
	Cwd        string `json:"cwd,omitempty" jsonschema:"the working directory, the user's home by default"`
	Timeout    uint32 `json:"timeout_seconds,omitempty" jsonschema:"when to kill it, 120 by default"`
	Background bool   `json:"background,omitempty" jsonschema:"return at once and leave it running, with its output in a file"`
}

// inShell runs a command with bash, which agents expect, or with sh if the image has no bash.
const inShell = `exec "$(command -v bash || echo sh)" -c "$0" 2>&1`

func (t tools) run(ctx context.Context, in runInput) (string, error) {
	command := &coppicev1.Command{Args: []string{"/bin/sh", "-c", inShell, in.Command}, Cwd: in.Cwd}
	if in.Background {
		file := "/tmp/" + ids.Process.New() + ".log"
		command.Args[2] = "exec >" + file + "; " + inShell
		process, err := t.Start(ctx, in.Session, command)
		return fmt.Sprintf("Started as pid %d. Its output goes to %s.", process.GetPid(), file), err
	}
	command.Timeout = durationpb.New(time.Duration(cmp.Or(in.Timeout, defaultTimeout)) * time.Second)
	var output capture
	result, err := t.RunWithUndo(client.WithSleepLimit(ctx, pauseLimit), in.Session, command, client.Streams{Stdout: &output, Stderr: &output})
	if err != nil {
		return "", err
	}
	outcome := fmt.Sprint("exit code ", result.Exit.GetCode())
	switch result.Exit.GetReason() {
	case coppicev1.ExitReason_EXIT_REASON_TIMED_OUT:
		outcome = "killed at its timeout: give it a longer one, or run it in the background"
	case coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY:
		outcome = "killed, since the session ran out of memory"
	default:
	}
	if result.Exit.GetOutputContinues() {
		outcome += " [processes that it started are still writing, and that is not shown: send their output to a file]"
	}
	if output.total <= maxShown {
		return outcome + "\n" + text(output.head), nil
	}
	// The file is in memory, because on the disk it would be the change that the next undo
	// reverts. Each long output replaces the previous one.
	const file = "/dev/shm/coppice-output.log"
	rest := fmt.Sprintf("Until the next long output, its first %d bytes are in %s: use read with an offset, or grep that file", len(output.head), file)
	if t.Upload(ctx, in.Session, file, bytes.NewReader(output.head), client.TransferOptions{}) != nil {
		rest = "Run it again with its output sent to a file, and read that"
	}
	return fmt.Sprintf("%s\n%s\n[The output has %d bytes, and its middle is left out. %s.]\n%s", outcome, text(output.head[:maxShown/2]), output.total, rest, text(output.tail)), nil
}

// capture keeps the beginning and the end of an output.
type capture struct {
	head, tail []byte
	total      int
}

func (c *capture) Write(p []byte) (int, error) {
	c.head, c.tail, c.total = append(c.head, p[:min(len(p), maxSaved-len(c.head))]...), append(c.tail, p...), c.total+len(p)
	c.tail = c.tail[max(0, len(c.tail)-maxShown/2):]
	return len(p), nil
}

func text(data []byte) string { return strings.ToValidUTF8(string(data), "\uFFFD") }

type readInput struct {
	target
	Path   string `json:"path" jsonschema:"absolute, or relative to the user's home"`
	Offset uint64 `json:"offset,omitempty" jsonschema:"the first byte to read"`
}

func (t tools) read(ctx context.Context, in readInput) (string, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// With no request id, the transfer is freed as soon as its caller has gone.
	stream, err := t.Files.ReadFile(ctx, &coppicev1.ReadFileRequest{Session: in.Session, Location: client.Locate(in.Path, ""), Offset: in.Offset})
	var content []byte
	for err == nil && len(content) <= maxShown {
		var response *coppicev1.ReadFileResponse
		response, err = stream.Recv()
		content = append(content, response.GetData()...)
	}
	if errors.Is(err, io.EOF) {
		return readable(content)
	} else if err != nil {
		return "", err
	}
	end := maxShown
	if line := bytes.LastIndexByte(content[:maxShown], '\n'); line > maxShown/2 {
		end = line + 1
	}
	for back := 1; back < utf8.UTFMax && !utf8.RuneStart(content[end]); back++ {
		end--
	}
	part, err := readable(content[:end])
	return fmt.Sprintf("%s\n[The file goes on: call read with the offset %d.]", part, in.Offset+uint64(end)), err
}

// readable refuses content that is not text, because an agent would corrupt it by writing it back.
func readable(content []byte) (string, error) {
	if !utf8.Valid(content) || bytes.IndexByte(content, 0) >= 0 {
		return "", errors.New("this is not text in UTF-8: look at it with run, through iconv, file or od")
	}
	return string(content), nil
}

type writeInput struct {
	target
	Path    string `json:"path" jsonschema:"absolute, or relative to the user's home"`
	Content string `json:"content" jsonschema:"all that the file is to hold"`
}

func (t tools) write(ctx context.Context, in writeInput) (string, error) {
	// A session that has undo turned on takes this snapshot by itself.
	found, err := t.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: in.Session})
	if err == nil && !found.GetSession().GetUndo() {
		_, err = t.Snapshots.MarkCommand(ctx, &coppicev1.MarkCommandRequest{Session: in.Session, Command: "write " + in.Path})
	}
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("Wrote %d bytes.", len(in.Content)), t.Upload(ctx, in.Session, in.Path, strings.NewReader(in.Content), client.TransferOptions{})
}
