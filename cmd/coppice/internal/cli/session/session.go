// Package session holds the commands that create, list, change and delete sessions.
package session

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Commands returns the commands for sessions.
func Commands() []*cobra.Command {
	return []*cobra.Command{
		createCommand(), lsCommand(), inspectCommand(), updateCommand(), eventsCommand(), rmCommand(),
		pauseCommand(), resumeCommand(), suspendCommand(), restoreCommand(),
	}
}

// AddCreateFlags adds the flags of `create`, and returns the request that they fill in.
func AddCreateFlags(cmd *cobra.Command) *coppicev1.CreateSessionRequest {
	request := &coppicev1.CreateSessionRequest{Size: &coppicev1.Size{}, Env: cliflag.Pairs{}, Labels: cliflag.Pairs{}, Egress: &coppicev1.Egress{}}
	flags := cmd.Flags()
	flags.StringVar(&request.Name, "name", "", "a name to use in place of the id")
	flags.StringVar(&request.Template, "template", "", "the template to start from (default base)")
	cliflag.AddSize(flags, request.GetSize())
	flags.VarP(cliflag.Pairs(request.Env), "env", "e", "set a variable for every command (repeatable)")
	flags.VarP(cliflag.Pairs(request.Labels), "label", "l", "set a label (repeatable)")
	cliflag.AddEgress(flags, request.GetEgress())
	request.Ingress = &coppicev1.Ingress{}
	flags.Var((*cliflag.Ports)(&request.Ingress.PublicPorts), "public-port", "let anybody reach this port through the edge (repeatable)")
	request.SnapshotSchedule, request.IdlePolicy = &coppicev1.SnapshotSchedule{}, &coppicev1.IdlePolicy{}
	addScheduleFlags(flags, request.GetSnapshotSchedule(), &request.Undo)
	addCrashFlag(flags, &request.OnCrash)
	addSleepFlags(flags, request.GetIdlePolicy(), &request.SuspendTime, &request.DeleteTime)
	flags.StringVar(&request.Project, "project", "", "the project that it belongs to, and whose secrets it gets")
	flags.StringVar(&request.User, "for-user", "", "the user that it belongs to, and whose secrets it gets")
	return request
}

func createCommand() *cobra.Command {
	var out output.Format
	cmd := &cobra.Command{Use: "create", Short: "Create a session and print its id", Args: command.Args(0, 0)}
	request := AddCreateFlags(cmd)
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
		response, err := command.Call(ctx, "creating a session", c.Sessions.CreateSession, request)
		if err != nil {
			return err
		}
		return out.ShowID(response.GetSession())
	})
	return out.AddFlags(cmd)
}

func lsCommand() *cobra.Command {
	var out output.Format
	request := &coppicev1.ListSessionsRequest{Labels: cliflag.Pairs{}}
	cmd := &cobra.Command{
		Use: "ls", Short: "List sessions, newest first", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return output.ShowAll(out, c.ListSessions(ctx, request),
				[]string{"ID", "NAME", "STATE", "TEMPLATE", "CPUS", "MEMORY", "CREATED", "LABELS"},
				func(s *coppicev1.Session) []string {
					return []string{s.GetId(), s.GetName(), output.Word(s.GetState()), s.GetTemplate(), fmt.Sprint(s.GetSize().GetCpus()),
						output.Size(s.GetSize().GetMemoryBytes()), output.Time(s.GetCreateTime()), output.Pairs(s.GetLabels())}
				})
		}),
	}
	cmd.Flags().VarP(cliflag.Pairs(request.Labels), "label", "l", "only sessions with this label (repeatable: all must match)")
	cmd.Flags().StringVar(&request.Project, "project", "", "only this project's sessions")
	cmd.Flags().Var((*cliflag.States)(&request.States), "state", "only sessions in this state (repeatable: any may match)")
	return out.AddListFlags(cmd)
}

func rmCommand() *cobra.Command {
	return command.Remove("rm ID...", "Delete sessions and their snapshots", Delete)
}

// Delete deletes a session.
func Delete(ctx context.Context, c *client.Client, session string) error {
	_, err := command.Call(ctx, "deleting "+session, c.Sessions.DeleteSession, &coppicev1.DeleteSessionRequest{Session: session})
	return err
}
