package console

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"syscall"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/retry"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	loginShell = `command -v bash >/dev/null && exec bash -l; exec sh -l`

	// controlTime is the timeout for a page's first message, a resize and a hang-up.
	controlTime = 10 * time.Second
	// checkEvery is how often a shell's key is checked while the page is not reading output.
	checkEvery = time.Second
	// hangUpFor is how long a hang-up waits for a sleeping session to wake.
	hangUpFor = 24 * time.Hour
	// maxInputQueue is how many messages, of 32 KiB at most, may wait for the shell to read them.
	maxInputQueue = 256
	// maxUnacknowledged is how many output messages may be waiting for the page to draw them.
	maxUnacknowledged = 16
)

// control is a text message from the page. The first one carries the key, since a browser cannot
// set headers on a WebSocket. Binary messages carry input and output.
type control struct {
	Key     string                  `json:"key"`
	Session string                  `json:"session"`
	Size    *coppicev1.TerminalSize `json:"size"`
	// Shown acknowledges one message of output.
	Shown bool `json:"shown"`
}

// shell connects a WebSocket to a process.
type shell struct {
	server
	ctx     context.Context
	conn    *websocket.Conn
	session string

	input          chan []byte
	unread         []byte
	unacknowledged chan struct{}
	// size holds the newest size that has not been applied to the terminal.
	size chan *coppicev1.TerminalSize
}

// terminal runs a shell for as long as the page stays connected, and tells the page how it ended.
func (s server) terminal(w http.ResponseWriter, r *http.Request) {
	// Accept refuses pages from other origins.
	conn, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	defer conn.Close(websocket.StatusNormalClosure, "")
	var hello control
	helloCtx, cancel := context.WithTimeout(r.Context(), controlTime)
	defer cancel()
	if wsjson.Read(helloCtx, conn, &hello) != nil {
		return
	}
	ctx, end := context.WithCancelCause(client.WithAPIKey(r.Context(), hello.Key))
	defer end(nil)
	sh := &shell{
		server: s, ctx: ctx, conn: conn,
		input: make(chan []byte, maxInputQueue), unacknowledged: make(chan struct{}, maxUnacknowledged), size: make(chan *coppicev1.TerminalSize, 1),
	}
	go func() { end(sh.listen(r.Context())) }()
	// Resolve a name to an id, since the platform's key, which may have to hang up, can only use
	// ids.
	found, err := s.api.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: hello.Session})
	if err != nil {
		_ = wsjson.Write(r.Context(), conn, failureOf(err))
		return
	}
	sh.session = found.GetSession().GetId()

	command := &coppicev1.Command{Args: []string{"/bin/sh", "-c", loginShell}, Env: map[string]string{"TERM": "xterm-256color"}, Terminal: cmp.Or(hello.Size, &coppicev1.TerminalSize{})}
	result, err := s.api.Run(ctx, sh.session, command, client.Streams{
		Stdin: sh, Stdout: sh,
		OnProcess: func(process *coppicev1.Process) { go sh.resize(process) },
		OnGap:     func(*coppicev1.Gap) { _, _ = io.WriteString(sh, "\r\n[some output was lost]\r\n") },
	})
	if result.Exit != nil {
		_ = wsjson.Write(ctx, conn, map[string]int32{"exit": result.Exit.GetCode()})
		return
	}
	if result.Process != nil {
		go sh.hangUp(context.WithoutCancel(r.Context()), result.Process)
	}
	_ = wsjson.Write(r.Context(), conn, failureOf(cmp.Or(context.Cause(ctx), err)))
}

// listen reads the page's messages. It blocks on nothing else, so it notices when the page
// disconnects.
func (sh *shell) listen(ctx context.Context) error {
	for {
		kind, data, err := sh.conn.Read(ctx)
		if err != nil {
			return err
		}
		if kind == websocket.MessageBinary {
			select {
			case sh.input <- data:
				continue
			default:
				return errors.New("the shell has left too much input unread")
			}
		}
		var message control
		if err := json.Unmarshal(data, &message); err != nil {
			return err
		}
		if message.Shown {
			dropOne(sh.unacknowledged)
		}
		if message.Size != nil {
			dropOne(sh.size)
			sh.size <- message.Size
		}
	}
}

func dropOne[T any](queue chan T) {
	select {
	case <-queue:
	default:
	}
}

func (sh *shell) Read(buffer []byte) (int, error) {
	if len(sh.unread) == 0 {
		select {
		case sh.unread = <-sh.input:
		case <-sh.ctx.Done():
			return 0, sh.ctx.Err()
		}
	}
	n := copy(buffer, sh.unread)
	sh.unread = sh.unread[n:]
	return n, nil
}

func (sh *shell) Write(data []byte) (int, error) {
	// While the page reads no output, the stream is not read either, so a revoked key would go
	// unnoticed.
	ctx, end := context.WithCancelCause(sh.ctx)
	defer end(nil)
	defer time.AfterFunc(checkEvery, func() { end(sh.waitForInvalidKey(ctx)) }).Stop()
	select {
	case sh.unacknowledged <- struct{}{}:
		return len(data), sh.conn.Write(ctx, websocket.MessageBinary, data)
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
}

// waitForInvalidKey returns when the shell's key stops being valid or ctx ends.
func (sh *shell) waitForInvalidKey(ctx context.Context) error {
	for {
		if _, err := sh.api.Keys.GetCaller(ctx, &coppicev1.GetCallerRequest{}); status.Code(err) == codes.Unauthenticated {
			return err
		}
		select {
		case <-time.After(checkEvery):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (sh *shell) resize(process *coppicev1.Process) {
	for {
		select {
		case size := <-sh.size:
			_ = sh.ifRunning(sh.ctx, func(ctx context.Context) error {
				_, err := sh.api.Processes.ResizeTerminal(ctx, &coppicev1.ResizeTerminalRequest{Session: sh.session, ProcessId: process.GetId(), Size: size})
				return err
			})
		case <-sh.ctx.Done():
			return
		}
	}
}

// hangUp sends the shell SIGHUP as soon as its session is running. If the user's key is no longer
// valid, as after signing out, it uses the edge's own key from edgeCtx.
func (sh *shell) hangUp(edgeCtx context.Context, process *coppicev1.Process) {
	request := &coppicev1.SignalProcessRequest{Session: sh.session, ProcessId: process.GetId(), Signal: uint32(syscall.SIGHUP)}
	signal := func(ctx context.Context) error {
		_, err := sh.api.Processes.SignalProcess(ctx, request)
		return err
	}
	_ = retry.Do(edgeCtx, retry.Backoff{First: checkEvery, Max: controlTime, Multiplier: 2, Limit: hangUpFor}, func(func()) bool {
		err := sh.ifRunning(context.WithoutCancel(sh.ctx), signal)
		if status.Code(err) == codes.Unauthenticated {
			err = sh.ifRunning(edgeCtx, signal)
		}
		return err != nil && status.Code(err) != codes.NotFound
	})
}

// ifRunning calls do only if the session is running, so that it is not woken.
func (sh *shell) ifRunning(ctx context.Context, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, controlTime)
	defer cancel()
	found, err := sh.api.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: sh.session})
	if err != nil || found.GetSession().GetState() != coppicev1.SessionState_SESSION_STATE_RUNNING {
		return cmp.Or(err, errNotRunning)
	}
	return do(ctx)
}

var errNotRunning = errors.New("the session is not running")
