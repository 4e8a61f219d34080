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
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	loginShell = `command -v bash >/dev/null && exec bash -l; exec sh -l`

	// controlTime bounds the wait for a page's first message, a resize and a hang-up.
	controlTime = 10 * time.Second
	// checkEvery is how often a shell's key is checked while its page draws nothing.
	checkEvery = time.Second
	// hangUpFor is how long a hang-up waits for a sleeping session to wake.
	hangUpFor = 24 * time.Hour
	// maxTyped is how many messages, of 32 KiB at most, may wait for the shell to read them.
	maxTyped = 256
	// maxUnshown is how many messages of output the page may have yet to draw.
	maxUnshown = 16
)

// control is a text message from the page. The first has the key, since a browser sets no
// header on a WebSocket. Binary messages are input one way, and output the other.
type control struct {
	Key     string                  `json:"key"`
	Session string                  `json:"session"`
	Size    *coppicev1.TerminalSize `json:"size"`
	// Shown acknowledges one message of output.
	Shown bool `json:"shown"`
}

// shell joins a WebSocket to a process.
type shell struct {
	server
	ctx     context.Context
	conn    *websocket.Conn
	session string

	typed   chan []byte
	unread  []byte
	unshown chan struct{}
	// size holds the newest that the terminal has not been given.
	size chan *coppicev1.TerminalSize
}

// terminal runs a shell for as long as the page stays, and tells it how that ended.
func (s server) terminal(w http.ResponseWriter, r *http.Request) {
	// This refuses the pages of other origins.
	conn, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	defer conn.Close(websocket.StatusNormalClosure, "")
	var hello control
	greeting, cancel := context.WithTimeout(r.Context(), controlTime)
	defer cancel()
	if wsjson.Read(greeting, conn, &hello) != nil {
		return
	}
	ctx, end := context.WithCancelCause(client.WithAPIKey(r.Context(), hello.Key))
	defer end(nil)
	sh := &shell{
		server: s, ctx: ctx, conn: conn,
		typed: make(chan []byte, maxTyped), unshown: make(chan struct{}, maxUnshown), size: make(chan *coppicev1.TerminalSize, 1),
	}
	go func() { end(sh.listen(r.Context())) }()
	// The platform's key, which may have to hang up, knows sessions only by their ids.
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

// listen takes the page's messages. It waits for nothing else, so it sees the page go.
func (sh *shell) listen(ctx context.Context) error {
	for {
		kind, data, err := sh.conn.Read(ctx)
		if err != nil {
			return err
		}
		if kind == websocket.MessageBinary {
			select {
			case sh.typed <- data:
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
			dropOne(sh.unshown)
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
		case sh.unread = <-sh.typed:
		case <-sh.ctx.Done():
			return 0, sh.ctx.Err()
		}
	}
	n := copy(buffer, sh.unread)
	sh.unread = sh.unread[n:]
	return n, nil
}

func (sh *shell) Write(data []byte) (int, error) {
	// While the page takes no output, the stream is not read, and its end would go unnoticed.
	ctx, end := context.WithCancelCause(sh.ctx)
	defer end(nil)
	defer time.AfterFunc(checkEvery, func() { end(sh.awaitEndOfKey(ctx)) }).Stop()
	select {
	case sh.unshown <- struct{}{}:
		return len(data), sh.conn.Write(ctx, websocket.MessageBinary, data)
	case <-ctx.Done():
		return 0, context.Cause(ctx)
	}
}

// awaitEndOfKey returns once the shell's key or ctx has ended.
func (sh *shell) awaitEndOfKey(ctx context.Context) error {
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

// hangUp ends the shell as soon as its session runs. If the person's key can no longer do that,
// as after signing out, the edge's own key in own does.
func (sh *shell) hangUp(own context.Context, process *coppicev1.Process) {
	request := &coppicev1.SignalProcessRequest{Session: sh.session, ProcessId: process.GetId(), Signal: uint32(syscall.SIGHUP)}
	signal := func(ctx context.Context) error {
		_, err := sh.api.Processes.SignalProcess(ctx, request)
		return err
	}
	for began, wait := time.Now(), checkEvery; time.Since(began) < hangUpFor; wait = min(2*wait, controlTime) {
		err := sh.ifRunning(context.WithoutCancel(sh.ctx), signal)
		if status.Code(err) == codes.Unauthenticated {
			err = sh.ifRunning(own, signal)
		}
		if err == nil || status.Code(err) == codes.NotFound {
			return
		}
		time.Sleep(wait)
	}
}

// ifRunning is for what is not worth waking a session for.
func (sh *shell) ifRunning(ctx context.Context, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, controlTime)
	defer cancel()
	found, err := sh.api.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: sh.session})
	if err != nil || found.GetSession().GetState() != coppicev1.SessionState_SESSION_STATE_RUNNING {
		return cmp.Or(err, errAsleep)
	}
	return do(ctx)
}

var errAsleep = errors.New("the session is not running")
