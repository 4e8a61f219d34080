package guestproxy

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
	"github.com/coppice/coppice/internal/templatespec"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const (
	defaultReadyTimeout = time.Minute
	maxReadyInterval    = 500 * time.Millisecond
	// maxQuotedOutput is how many bytes from the end of a command's output an error quotes.
	maxQuotedOutput = 1000
	// readyCheckPrefix begins the process id of each run of a ready check.
	readyCheckPrefix = "ready-"
)

// AwaitReady waits until a session that has just booted passes its template's ready check.
func (p *Proxy) AwaitReady(ctx context.Context, caller *coppicev1.Caller, session *store.Session) error {
	template, g := session.Record.GetTemplate(), p.guest(Call{Caller: caller}, session.GetId())
	var failure string
	limit := cmp.Or(template.GetReadyTimeout().AsDuration(), defaultReadyTimeout)
	for start := time.Now(); ; {
		if err := g.checkStartCommand(ctx, session); err != nil || len(template.GetReadyArgs()) == 0 {
			return err
		}
		check := &coppicev1.Command{Args: template.GetReadyArgs(), Timeout: durationpb.New(max(limit-time.Since(start), time.Second))}
		check.Env, g.command = templatespec.StartEnv(template.GetBuildEnv(), session.GetEnv()), check
		quote, exit, err := g.tail(ctx, &guestv1.ReadOutputRequest{Id: readyCheckPrefix + ids.Process.New(), Start: check})
		if err != nil || exit.GetCode() == 0 {
			return rpc.Wrap(err, "the template's ready check")
		}
		// The last attempt is often killed at the time limit, so an earlier failure says more.
		if exit.GetReason() != coppicev1.ExitReason_EXIT_REASON_TIMED_OUT {
			failure = fmt.Sprintf("it ends with code %d%s", exit.GetCode(), quote)
		}
		if time.Since(start) > limit {
			return status.Errorf(codes.FailedPrecondition, "the template's ready check has not passed in %s: %s", limit, cmp.Or(failure, "it does not end"+quote))
		}
		if err := rpc.Sleep(ctx, min(10*time.Millisecond+time.Since(start)/10, maxReadyInterval)); err != nil {
			return err
		}
	}
}

// checkStartCommand returns an error if the template's start command could not be started. If
// the template has a ready check, a non-zero exit code is an error too.
func (g *guest) checkStartCommand(ctx context.Context, session *store.Session) error {
	template := session.Record.GetTemplate()
	command := &coppicev1.Command{Args: template.GetStartArgs(), Env: templatespec.StartEnv(template.GetBuildEnv(), session.GetEnv())}
	if len(command.GetArgs()) == 0 {
		return nil
	}
	// The guest starts the command at boot. Starting it again returns its status, or why it failed.
	started, err := invoke(ctx, g, guestv1.WorkServiceClient.StartProcess, &guestv1.StartProcessRequest{Id: ids.StartProcess, Command: command})
	if code := started.GetProcess().GetExit().GetCode(); code != 0 && len(template.GetReadyArgs()) > 0 {
		quote, _, _ := g.tail(ctx, &guestv1.ReadOutputRequest{Id: ids.StartProcess})
		return status.Errorf(codes.FailedPrecondition, "the template's start command has ended with code %d%s", code, quote)
	}
	return rpc.Wrap(err, "the template's start command")
}

// WarmUp has a session start a shell that does nothing, if it has one.
func (p *Proxy) WarmUp(ctx context.Context, caller *coppicev1.Caller, sessionID string) {
	g := p.guest(Call{Caller: caller}, sessionID)
	g.command = &coppicev1.Command{Args: []string{"/bin/sh", "-c", ":"}, Timeout: durationpb.New(defaultReadyTimeout)}
	_, _, _ = g.tail(ctx, &guestv1.ReadOutputRequest{Id: readyCheckPrefix + ids.Process.New(), Start: g.command})
}

// CheckDefaultUser fails if the default user of a session's template does not exist on its disk.
func (p *Proxy) CheckDefaultUser(ctx context.Context, caller *coppicev1.Caller, sessionID string) error {
	stat := &guestv1.StatFileRequest{Location: &coppicev1.Location{Path: "/"}}
	_, err := invoke(ctx, p.guest(Call{Caller: caller}, sessionID), guestv1.WorkServiceClient.StatFile, stat)
	return rpc.Wrap(err, "the template's user")
}

// hideBuildEnv removes the variables from the description of a start command or a ready check,
// because they include the template's build-only variables.
func hideBuildEnv(process *coppicev1.Process) *coppicev1.Process {
	if id := process.GetId(); process.GetCommand() != nil && (id == ids.StartProcess || strings.HasPrefix(id, readyCheckPrefix)) {
		process.Command.Env = nil
	}
	return process
}

// tail waits for a command to exit. It returns the end of its output as a clause to append to
// an error message.
func (g *guest) tail(ctx context.Context, req *guestv1.ReadOutputRequest) (quote string, exit *coppicev1.Exit, err error) {
	var last []byte
	err = g.readOutput(ctx, req, func(output *coppicev1.Output) error {
		last, exit = append(append(last, output.GetStdout()...), output.GetStderr()...), output.GetExit()
		last = last[max(0, len(last)-maxQuotedOutput):]
		return nil
	})
	if err == nil && exit == nil {
		err = status.Error(codes.DataLoss, "the sandbox's guest daemon ended a command's output early")
	}
	if text := strings.TrimSpace(string(last)); text != "" {
		quote = fmt.Sprintf(", and says %q", text)
	}
	return quote, exit, err
}
