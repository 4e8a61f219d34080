package api

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/templates"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	defaultReadyTimeout = time.Minute
	maxReadyInterval    = 500 * time.Millisecond
	// lastWords is how much of a command's output an error quotes.
	lastWords = 1000
	// readyCheckPrefix begins the process id of each run of a ready check.
	readyCheckPrefix = "ready-"
)

// completeCreate returns a new session once it is ready, or else undoes its create.
func (b *Backend) completeCreate(ctx context.Context, session *store.Session) (ready *store.Session, _ error) {
	b.Sessions.KeepAlive(ctx, session)
	err := b.awaitReady(ctx, session)
	if err == nil {
		ready, err = b.Sessions.MarkReady(ctx, session)
	}
	switch code := status.Code(err); {
	case err == nil || ctx.Err() != nil || code == codes.Unavailable:
		// A caller who was cut off may repeat the request before the lease expires.
	case code == codes.NotFound:
		err = status.Errorf(codes.Aborted, "session %s was deleted before it was ready", session.GetId())
	default:
		b.Sessions.UndoCreate(session, err)
	}
	return ready, err
}

// awaitReady waits until a session that has booted passes its template's check.
func (b *Backend) awaitReady(ctx context.Context, session *store.Session) error {
	template, g := session.Record.GetTemplate(), b.guest(session.GetId(), 0)
	g.toldOfLoss = true // The check's commands are not the caller's.
	var failure string
	limit := cmp.Or(template.GetReadyTimeout().AsDuration(), defaultReadyTimeout)
	for began := time.Now(); ; {
		if err := g.checkStart(ctx, session); err != nil || len(template.GetReadyArgs()) == 0 {
			return err
		}
		check := &coppicev1.Command{Args: template.GetReadyArgs(), Timeout: durationpb.New(max(limit-time.Since(began), time.Second))}
		check.Env, g.command = templates.StartEnv(template.GetBuildEnv(), session.GetEnv()), check
		said, exit, err := g.tail(ctx, &guestv1.ReadOutputRequest{Id: readyCheckPrefix + ids.Process.New(), Start: check})
		if err != nil || exit.GetCode() == 0 {
			return rpc.Wrap(err, "the template's ready check")
		}
		// The last try is often cut off by the limit, and an earlier one then says more.
		if exit.GetReason() != coppicev1.ExitReason_EXIT_REASON_TIMED_OUT {
			failure = fmt.Sprintf("it ends with code %d%s", exit.GetCode(), said)
		}
		if time.Since(began) > limit {
			return status.Errorf(codes.FailedPrecondition, "the template's ready check has not passed in %s: %s", limit, cmp.Or(failure, "it does not end"+said))
		}
		if err := rpc.Sleep(ctx, min(10*time.Millisecond+time.Since(began)/10, maxReadyInterval)); err != nil {
			return err
		}
	}
}

// checkStart says how the start command has failed, if it has. How it ends counts only
// while there is a ready check to wait for.
func (g *guest) checkStart(ctx context.Context, session *store.Session) error {
	template := session.Record.GetTemplate()
	command := &coppicev1.Command{Args: template.GetStartArgs(), Env: templates.StartEnv(template.GetBuildEnv(), session.GetEnv())}
	if len(command.GetArgs()) == 0 {
		return nil
	}
	// The guest has started it. If it could not, starting it again gives the reason.
	started, err := ask(ctx, g, guestv1.WorkServiceClient.StartProcess, &guestv1.StartProcessRequest{Id: ids.StartProcess, Command: command})
	if code := started.GetProcess().GetExit().GetCode(); code != 0 && len(template.GetReadyArgs()) > 0 {
		said, _, _ := g.tail(ctx, &guestv1.ReadOutputRequest{Id: ids.StartProcess})
		return status.Errorf(codes.FailedPrecondition, "the template's start command has ended with code %d%s", code, said)
	}
	return rpc.Wrap(err, "the template's start command")
}

// hideBuildEnv takes the variables out of the record of a start command or a ready check,
// since they include the template's build-only ones.
func hideBuildEnv(process *coppicev1.Process) *coppicev1.Process {
	if id := process.GetId(); process.GetCommand() != nil && (id == ids.StartProcess || strings.HasPrefix(id, readyCheckPrefix)) {
		process.Command.Env = nil
	}
	return process
}

// tail reads a command to its end, and words its last output as the end of a sentence.
func (g *guest) tail(ctx context.Context, req *guestv1.ReadOutputRequest) (said string, exit *coppicev1.Exit, err error) {
	var last []byte
	err = g.read(ctx, req, func(output *coppicev1.Output) error {
		last, exit = append(append(last, output.GetStdout()...), output.GetStderr()...), output.GetExit()
		last = last[max(0, len(last)-lastWords):]
		return nil
	})
	if err == nil && exit == nil {
		err = status.Error(codes.DataLoss, "the sandbox's guest daemon ended a command's output early")
	}
	if text := strings.TrimSpace(string(last)); text != "" {
		said = fmt.Sprintf(", and says %q", text)
	}
	return said, exit, err
}
