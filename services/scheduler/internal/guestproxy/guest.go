// Package guestproxy passes commands, file calls and port connections to a session's guest
// daemon, by way of the session's node.
//
// It wakes the session if necessary, and retries a call that is interrupted, so callers do not
// notice when a session is snapshotted, suspended or moved.
package guestproxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/payload"
	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	// unreachableTimeout is how long a call is retried while a running session's guest is unreachable.
	unreachableTimeout = 2 * time.Minute
	// minAttempts makes sure that a call is retried even if its attempts block for a long time.
	minAttempts = 8
	// closeTimeout bounds the call that closes a transfer. The guest closes an abandoned one itself.
	closeTimeout = 2 * time.Second
)

// Proxy makes calls to guests. It does not check permissions: the API has done that.
type Proxy struct {
	Store     *store.Store
	Fleet     *fleet.Fleet
	Sessions  *sessions.Manager
	Snapshots *snapshots.Manager
}

// Call is what the API already knows about the call that a Proxy serves.
type Call struct {
	Caller *coppicev1.Caller
	// Session, if not nil, is the session that the request names, as just read. It saves the
	// first attempt a read. If it is out of date, the node refuses that attempt.
	Session *store.Session
}

// guest is one API call's client for a session's guest daemon. It follows the session from
// one sandbox to the next, as long as the session's epoch stays the same.
type guest struct {
	*Proxy
	caller *coppicev1.Caller
	// idOrName becomes the session's id at the first attempt.
	idOrName string
	// cached is a recent copy of the session, for the next attempt only.
	cached *store.Session
	// epoch is the one that the caller gave, or else the session's at the first attempt.
	epoch uint64
	// passive makes calls wait for a sleeping session instead of waking it.
	passive bool
	// onWait, if set, is called now and then while a passive call waits.
	onWait func(*coppicev1.SessionWait) error
	// command is the command that the calls may start, if any.
	command *coppicev1.Command
	// attempts counts consecutive attempts that made no progress.
	attempts int
	// userCall marks a command or file call, and requestID is its request's id.
	userCall  bool
	requestID string
	// lossReported means that the response already carries the session's loss.
	lossReported bool
	// viewer, if set, answers in place of the session's own guest.
	viewer *viewer
}

// guest returns a client for calls that are not the caller's own commands or file calls.
func (p *Proxy) guest(call Call, idOrName string) *guest {
	return &guest{Proxy: p, caller: call.Caller, idOrName: idOrName, cached: call.Session}
}

// guestFor returns a client for a command or file call.
func (p *Proxy) guestFor(call Call, req interface{ GetSession() string }) *guest {
	g := p.guest(call, req.GetSession())
	g.userCall = true
	if withID, ok := req.(interface{ GetRequestId() string }); ok {
		g.requestID = withID.GetRequestId()
	}
	return g
}

// isActiveUserCall reports whether this is a command or file call that is not merely
// continuing a stream. A continued stream may have nobody reading it.
func (g *guest) isActiveUserCall() bool { return g.userCall && !g.passive }

// do runs an idempotent call, and retries it whenever the guest is unavailable.
func (g *guest) do(ctx context.Context, call func(context.Context, guestv1.WorkServiceClient) error) error {
	if g.viewer != nil {
		return g.viewer.do(ctx, call)
	}
	var unreachableFor time.Duration
	for g.attempts = 0; ; g.attempts++ {
		session, err := g.prepare(ctx)
		if err != nil {
			return err
		}
		previousEpoch := g.epoch
		g.idOrName, g.epoch = session.GetId(), session.GetEpoch()

		start := time.Now()
		var conn guestConn
		err = g.Fleet.CallOnce(session.GetNode(), func(node *grpc.ClientConn) error {
			conn.node = node
			return call(g.toSandbox(ctx, session), guestv1.NewWorkServiceClient(&conn))
		})
		if err == nil {
			g.cached = session
			return nil
		}
		if !conn.sent.Load() || rpc.IsNotDelivered(err) {
			// The sandbox never saw the call. If it has crashed, the call may go to the next epoch.
			g.epoch = previousEpoch
		}
		delay := time.Millisecond << min(g.attempts, 8)
		unreachableFor += time.Since(start) + delay
		// Only consecutive failures count, and only if no operation in progress explains them.
		if g.attempts == 0 || session.Record.GetOperation() != nil {
			unreachableFor = 0
		}
		if status.Code(err) != codes.Unavailable || (unreachableFor > unreachableTimeout && g.attempts >= minAttempts) {
			return err
		}
		if err := rpc.Sleep(ctx, delay); err != nil {
			return err
		}
	}
}

// prepare returns the session once it is running and the call may be sent to it.
func (g *guest) prepare(ctx context.Context) (*store.Session, error) {
	session, err := g.awaitRunning(ctx)
	if err != nil {
		return nil, err
	}
	if err := g.reportLoss(ctx, session); err != nil {
		return nil, err
	}
	if session.Record.GetLease() != nil && g.isActiveUserCall() && !isReadOnly(g.caller, session) {
		if err := g.Sessions.MarkUsed(ctx, session); err != nil {
			return nil, err
		}
	}
	if g.epoch != 0 && g.epoch != session.GetEpoch() {
		return nil, status.Errorf(codes.Aborted, "session %s was rolled back or restarted (%s), so the process, transfer or connection of this call is gone: start it again",
			session.GetId(), cmp.Or(session.GetUnreportedLoss().GetMessage(), session.GetStateReason(), fmt.Sprintf("its epoch is %d, not %d", session.GetEpoch(), g.epoch)))
	}
	addPlaceholders(g.command, session)
	return session, nil
}

// awaitRunning wakes the session, or for a passive call waits until someone else does.
func (g *guest) awaitRunning(ctx context.Context) (*store.Session, error) {
	cached := g.cached
	g.cached = nil
	if cached != nil && g.Sessions.IsRunning(cached) {
		return cached, nil
	}
	defer g.sendWaitNotices(ctx)()
	readOnly, err := g.readOnlySession(ctx, Call{Caller: g.caller, Session: cached}, g.idOrName)
	switch {
	case err != nil:
		return nil, err
	case readOnly != nil:
		return g.awaitRunningReadOnly(ctx, readOnly.GetId())
	}
	return g.Sessions.Wake(ctx, g.caller.GetOrganisation(), g.idOrName, !g.passive)
}

// saveUndoPoint saves the disk for an undo of the command that is about to run, if the session
// has undo turned on or force is set.
func (g *guest) saveUndoPoint(ctx context.Context, command string, force bool) error {
	if g.cached != nil && !g.cached.GetUndo() && !force {
		return nil
	}
	g.cached = nil
	return g.Sessions.BeforeCommand(ctx, g.caller.GetOrganisation(), g.idOrName, g.requestID, command, force)
}

// addPlaceholders gives a command a variable for each of the session's secrets, unless the
// command sets that variable. Doing this for each command picks up changes to the secrets.
func addPlaceholders(command *coppicev1.Command, session *store.Session) {
	if command == nil {
		return
	}
	env := policies.Placeholders(session)
	maps.Copy(env, command.GetEnv())
	command.Env = env
}

// invoke makes a unary call to the guest, with retries.
func invoke[Request, Reply any](ctx context.Context, g *guest,
	method func(guestv1.WorkServiceClient, context.Context, Request, ...grpc.CallOption) (Reply, error), req Request,
) (reply Reply, err error) {
	err = g.do(ctx, func(ctx context.Context, work guestv1.WorkServiceClient) error {
		reply, err = method(work, ctx, req)
		return err
	})
	return reply, err
}

// readOutput passes a stream's output to send, which must not keep its bytes. After an interruption
// it resumes at the last cursor.
func (g *guest) readOutput(ctx context.Context, req *guestv1.ReadOutputRequest, send func(*coppicev1.Output) error) error {
	return g.do(ctx, func(ctx context.Context, work guestv1.WorkServiceClient) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := work.ReadOutput(ctx, req)
		for err == nil {
			var reply *guestv1.ReadOutputResponse
			if reply, err = stream.Recv(); err != nil {
				break
			}
			output := reply.GetOutput()
			if !isContiguous(req.GetCursor(), output) {
				return status.Error(codes.DataLoss, "the sandbox's guest daemon sent output that does not follow on from its previous output")
			}
			output.Cursor.Epoch = g.epoch
			req.Cursor, req.Start, g.attempts = output.GetCursor(), nil, 0
			if err = send(output); err == nil && output.GetExit() != nil {
				return nil
			}
			payload.Free(output.GetStdout())
			payload.Free(output.GetStderr())
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
}

// isContiguous reports whether output begins where the previous output ended.
func isContiguous(previous *coppicev1.Cursor, output *coppicev1.Output) bool {
	next, gap := output.GetCursor(), output.GetGap()
	return next != nil &&
		next.GetStdoutOffset() == previous.GetStdoutOffset()+uint64(len(output.GetStdout()))+gap.GetStdoutBytes() &&
		next.GetStderrOffset() == previous.GetStderrOffset()+uint64(len(output.GetStderr()))+gap.GetStderrBytes()
}

// closeTransfer frees a transfer or a connection, if the guest is reachable.
func (g *guest) closeTransfer(ctx context.Context, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
	defer cancel()
	g.passive = true
	_, _ = invoke(ctx, g, guestv1.WorkServiceClient.CloseTransfer, &guestv1.CloseTransferRequest{Id: id})
}

func isRunning(session *store.Session) bool {
	return session != nil && session.GetState() == coppicev1.SessionState_SESSION_STATE_RUNNING
}
