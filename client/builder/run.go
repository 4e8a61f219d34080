package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Run runs a command that must succeed, with more variables. The stage's own take precedence.
func (s *Stage) Run(ctx context.Context, args []string, more map[string]string) error {
	env := map[string]string{}
	maps.Copy(env, more)
	maps.Copy(env, s.StepEnv())
	command := s.command(args, env)
	return s.step(ctx, func() error {
		result, err := s.execute(ctx, command)
		return cmp.Or(err, exitError(result.Exit))
	}, "run", command, s.b.Spec.GetEgress())
}

// runContained is Run as a Dockerfile has it: with mounts, perhaps with no network, and with no
// process left afterwards. env has all the variables.
func (s *Stage) runContained(ctx context.Context, args []string, env map[string]string, mounts []mount, offline bool) error {
	if offline && s.b.Spec.GetEgress().GetPolicy() != "" {
		return errors.New("RUN --network=none is not supported with --policy, which may allow any host")
	}
	command := s.command(args, env)
	return s.step(ctx, func() error {
		if err := s.mount(ctx, mounts, command.GetEnv()); err != nil {
			return err
		}
		if offline {
			if err := s.setEgress(ctx, &coppicev1.Egress{}); err != nil {
				return err
			}
		}
		result, err := s.execute(ctx, command)
		if err != nil {
			return err
		}
		// A process that lived on would write to the disk where a mount was.
		_, err = s.b.Client.Processes.SignalProcess(ctx, &coppicev1.SignalProcessRequest{Session: s.session, ProcessId: result.Process.GetId()})
		if err != nil && status.Code(err) != codes.NotFound {
			return cmp.Or(exitError(result.Exit), err)
		}
		// The caches keep what a failed command has put in them.
		if err := cmp.Or(exitError(result.Exit), s.unmount(ctx, mounts)); err != nil || !offline {
			return err
		}
		return s.setEgress(ctx, s.b.Spec.GetEgress())
	}, "run", command, s.b.Spec.GetEgress(), mounts, offline)
}

func (s *Stage) command(args []string, env map[string]string) *coppicev1.Command {
	return &coppicev1.Command{Args: args, User: cmp.Or(s.User, root), Cwd: cmp.Or(s.Workdir, "/"), Env: env}
}

func (s *Stage) execute(ctx context.Context, command *coppicev1.Command) (client.Result, error) {
	return s.b.Client.Run(ctx, s.session, command, client.Streams{Stdout: s.b.Log, Stderr: s.b.Log})
}

func exitError(exit *coppicev1.Exit) error {
	if exit.GetReason() == coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY {
		return errors.New("the command ran out of memory: give the template more")
	} else if exit.GetCode() != 0 {
		return fmt.Errorf("the command ended with code %d", exit.GetCode())
	}
	return nil
}

func (s *Stage) setEgress(ctx context.Context, egress *coppicev1.Egress) error {
	_, err := s.b.Client.Sessions.UpdateSession(ctx, &coppicev1.UpdateSessionRequest{
		Session: s.session, Egress: egress, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"egress"}},
	})
	return err
}
