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

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	loginShell = `command -v bash >/dev/null && exec bash -l; exec sh -l`

	// controlTime bounds the wait for a page's first message, a resize and a hang-up.
	controlTime = 10 * time.Second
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
		server: s, ctx: ctx, conn: conn, session: hello.Session,
		typed: make(chan []byte, maxTyped), unshown: make(chan struct{}, maxUnshown), size: make(chan *coppicev1.TerminalSize, 1),
	}
	go func() { end(sh.listen(r.Context())) }()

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
		sh.hangUp(result.Process)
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
	select {
	case sh.unshown <- struct{}{}:
		return len(data), sh.conn.Write(sh.ctx, websocket.MessageBinary, data)
	case <-sh.ctx.Done():
		return 0, sh.ctx.Err()
	}
}

func (sh *shell) resize(process *coppicev1.Process) {
	for {
		select {
		case size := <-sh.size:
			sh.ifRunning(func(ctx context.Context) {
				_, _ = sh.api.Processes.ResizeTerminal(ctx, &coppicev1.ResizeTerminalRequest{Session: sh.session, ProcessId: process.GetId(), Size: size})
			})
		case <-sh.ctx.Done():
			return
		}
	}
}

func (sh *shell) hangUp(process *coppicev1.Process) {
	sh.ifRunning(func(ctx context.Context) {
		_, _ = sh.api.Processes.SignalProcess(ctx, &coppicev1.SignalProcessRequest{Session: sh.session, ProcessId: process.GetId(), Signal: uint32(syscall.SIGHUP)})
	})
}

// ifRunning is for what is not worth waking a session for.
func (sh *shell) ifRunning(do func(context.Context)) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(sh.ctx), controlTime)
	defer cancel()
	found, _ := sh.api.Sessions.GetSession(ctx, &coppicev1.GetSessionRequest{Session: sh.session})
	if found.GetSession().GetState() == coppicev1.SessionState_SESSION_STATE_RUNNING {
		do(ctx)
	}
}
