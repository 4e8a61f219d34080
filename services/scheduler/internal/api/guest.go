package api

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

	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// patience is how long a running session's guest may be out of reach.
const patience = 2 * time.Minute

// minAttempts keeps a call that was long in waiting from giving up when it is cut off.
const minAttempts = 8

// guest is a caller's line to one session's guest daemon. It follows the session
// from sandbox to sandbox, for as long as its history goes on unbroken.
type guest struct {
	*Backend
	session string
	// epoch is that of the first contact, unless the caller named one.
	epoch uint64
	// passive waits for a sleeping session instead of waking it.
	passive bool
	// command is one that the calls may start.
	command *coppicev1.Command
	// attempts counts those that were cut off with nothing to show.
	attempts int
	// reached is the session as of the last call, if that worked.
	reached *store.Session
	// toldOfLoss says that the response carries the session's loss already.
	toldOfLoss bool
	// viewer, if set, answers in place of the session's own guest.
	viewer *viewer
}

func (b *Backend) guest(session string, epoch uint64) *guest {
	return &guest{Backend: b, session: session, epoch: epoch}
}

// do makes a call that can be repeated, again whenever it is cut off.
func (g *guest) do(ctx context.Context, call func(context.Context, guestv1.WorkServiceClient) error) error {
	if g.viewer != nil {
		return g.viewer.do(ctx, call)
	}
	var spent time.Duration
	for g.attempts = 0; ; g.attempts++ {
		session, err := g.awake(ctx)
		if err != nil {
			return err
		}
		if err := g.reportLoss(ctx, session); err != nil {
			return err
		}
		if session.Record.GetLease() != nil && g.isCallersWork(ctx) && !onlyReads(ctx, session) {
			if err := g.Sessions.MarkUsed(ctx, session); err != nil {
				return err
			}
		}
		earlierEpoch := g.epoch
		if g.epoch != 0 && g.epoch != session.GetEpoch() {
			return status.Errorf(codes.Aborted, "session %s was rolled back or restarted (%s), so what this call was following is gone: start it again",
				session.GetId(), cmp.Or(session.GetUnreportedLoss().GetMessage(), session.GetStateReason(), fmt.Sprintf("its epoch is %d, not %d", session.GetEpoch(), g.epoch)))
		}
		g.session, g.epoch = session.GetId(), session.GetEpoch()
		addPlaceholders(g.command, session)

		began := time.Now()
		var conn guestConn
		err = g.Fleet.CallOnce(session.GetNode(), func(node *grpc.ClientConn) error {
			conn.node = node
			return call(toSandbox(ctx, session), guestv1.NewWorkServiceClient(&conn))
		})
		if err == nil {
			g.reached = session
			return nil
		}
		if !conn.sent.Load() || rpc.IsNotDelivered(err) {
			// A sandbox that has crashed unnoticed must not cost a call that it never saw.
			g.epoch = earlierEpoch
		}
		// Time counts only while attempts fail one after another, with no step in
		// progress to explain it.
		delay := time.Millisecond << min(g.attempts, 8)
		if spent += time.Since(began) + delay; g.attempts == 0 || session.Record.GetOperation() != nil {
			spent = 0
		}
		if status.Code(err) != codes.Unavailable || (spent > patience && g.attempts >= minAttempts) {
			return err
		}
		if err := rpc.Sleep(ctx, delay); err != nil {
			return err
		}
	}
}

// isCallersWork reports whether this is a caller's command or file call. A stream that is
// only being carried on is not one, since it may have no reader.
func (g *guest) isCallersWork(ctx context.Context) bool {
	method, _ := grpc.Method(ctx)
	return !g.passive && belongsTo(method, coppicev1.ProcessService_ServiceDesc, coppicev1.FileService_ServiceDesc)
}

// addPlaceholders sets a variable for each of the session's secrets, unless the
// command sets it. Done at each start, it follows the grants as they change.
func addPlaceholders(command *coppicev1.Command, session *store.Session) {
	if command == nil {
		return
	}
	env := lifecycle.Placeholders(session)
	maps.Copy(env, command.GetEnv())
	command.Env = env
}

// ask is do for a call with one answer.
func ask[Request, Reply any](ctx context.Context, g *guest,
	method func(guestv1.WorkServiceClient, context.Context, Request, ...grpc.CallOption) (Reply, error), req Request,
) (reply Reply, err error) {
	err = g.do(ctx, func(ctx context.Context, work guestv1.WorkServiceClient) error {
		reply, err = method(work, ctx, req)
		return err
	})
	return reply, err
}

// read passes a stream's output to send, and reads on from where it got to
// whenever it is cut off.
func (g *guest) read(ctx context.Context, req *guestv1.ReadOutputRequest, send func(*coppicev1.Output) error) error {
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
			if !follows(req.GetCursor(), output) {
				return status.Error(codes.DataLoss, "the sandbox's guest daemon sent output that does not follow on from the last")
			}
			output.Cursor.Epoch = g.epoch
			req.Cursor, req.Start, g.attempts = output.GetCursor(), nil, 0
			if err = send(output); err == nil && output.GetExit() != nil {
				return nil
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
}

// closeTimeout bounds the wait to close a transfer, which else closes by itself.
const closeTimeout = 2 * time.Second

// closeTransfer frees a transfer or a connection, if the guest can be reached.
func (g *guest) closeTransfer(ctx context.Context, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
	defer cancel()
	g.passive = true
	_, _ = ask(ctx, g, guestv1.WorkServiceClient.CloseTransfer, &guestv1.CloseTransferRequest{Id: id})
}

// follows reports whether a step of output begins where the last one ended.
func follows(last *coppicev1.Cursor, output *coppicev1.Output) bool {
	next, gap := output.GetCursor(), output.GetGap()
	return next != nil &&
		next.GetStdoutOffset() == last.GetStdoutOffset()+uint64(len(output.GetStdout()))+gap.GetStdoutBytes() &&
		next.GetStderrOffset() == last.GetStderrOffset()+uint64(len(output.GetStderr()))+gap.GetStderrBytes()
}
