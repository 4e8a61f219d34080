package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// addCreateFlags returns the request that the flags will fill in.
func addCreateFlags(command *cobra.Command) *coppicev1.CreateSessionRequest {
	request := &coppicev1.CreateSessionRequest{Size: &coppicev1.Size{}, Env: pairsFlag{}, Labels: pairsFlag{}, Egress: &coppicev1.Egress{}}
	flags := command.Flags()
	flags.StringVar(&request.Name, "name", "", "a name to use in place of the id")
	flags.StringVar(&request.Template, "template", "", "the template to start from (default base)")
	addSizeFlags(flags, request.GetSize())
	flags.VarP(pairsFlag(request.Env), "env", "e", "set a variable for every command (repeatable)")
	flags.VarP(pairsFlag(request.Labels), "label", "l", "set a label (repeatable)")
	addEgressFlags(flags, request.GetEgress())
	request.Ingress = &coppicev1.Ingress{}
	flags.Var((*portsFlag)(&request.Ingress.PublicPorts), "public-port", "let anybody reach this port through the edge (repeatable)")
	request.SnapshotSchedule, request.IdlePolicy = &coppicev1.SnapshotSchedule{}, &coppicev1.IdlePolicy{}
	addScheduleFlags(flags, request.GetSnapshotSchedule(), &request.Undo)
	addCrashFlag(flags, &request.OnCrash)
	addSleepFlags(flags, request.GetIdlePolicy(), &request.SuspendTime, &request.DeleteTime)
	flags.StringVar(&request.Project, "project", "", "the project that it belongs to, and whose secrets it gets")
	flags.StringVar(&request.User, "for-user", "", "the user that it belongs to, and whose secrets it gets")
	return request
}

func addSizeFlags(flags *pflag.FlagSet, size *coppicev1.Size) {
	flags.Uint32Var(&size.Cpus, "cpus", 0, "processors")
	flags.Var((*sizeFlag)(&size.MemoryBytes), "memory", "memory, such as 512MiB")
	flags.Var((*sizeFlag)(&size.DiskBytes), "disk", "disk space, such as 10GiB")
}

func createCommand() *cobra.Command {
	var out output
	command := &cobra.Command{Use: "create", Short: "Create a session and print its id", Args: arguments(0, 0)}
	request := addCreateFlags(command)
	command.RunE = connected(func(ctx context.Context, c *client.Client, _ []string) error {
		response, err := call(ctx, "creating a session", c.Sessions.CreateSession, request)
		if err != nil {
			return err
		}
		return out.showNew(response.GetSession())
	})
	return out.addFlags(command)
}

func lsCommand() *cobra.Command {
	var out output
	request := &coppicev1.ListSessionsRequest{Labels: pairsFlag{}}
	command := &cobra.Command{
		Use: "ls", Short: "List sessions, newest first", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return showAll(out, c.ListSessions(ctx, request),
				[]string{"ID", "NAME", "STATE", "TEMPLATE", "CPUS", "MEMORY", "CREATED", "LABELS"},
				func(s *coppicev1.Session) []string {
					return []string{s.GetId(), s.GetName(), word(s.GetState()), s.GetTemplate(), fmt.Sprint(s.GetSize().GetCpus()),
						formatSize(s.GetSize().GetMemoryBytes()), formatTime(s.GetCreateTime()), formatPairs(s.GetLabels())}
				})
		}),
	}
	command.Flags().VarP(pairsFlag(request.Labels), "label", "l", "only sessions with this label (repeatable: all must match)")
	command.Flags().StringVar(&request.Project, "project", "", "only this project's sessions")
	command.Flags().Var((*statesFlag)(&request.States), "state", "only sessions in this state (repeatable: any may match)")
	return out.addListFlags(command)
}

func rmCommand() *cobra.Command {
	return removeCommand("rm ID...", "Delete sessions and their snapshots", deleteSession)
}

func deleteSession(ctx context.Context, c *client.Client, session string) error {
	_, err := call(ctx, "deleting "+session, c.Sessions.DeleteSession, &coppicev1.DeleteSessionRequest{Session: session})
	return err
}
