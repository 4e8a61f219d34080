// Package process holds the commands that run, attach to and signal processes in a session.
package process

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Commands returns the commands for processes.
func Commands() []*cobra.Command {
	return []*cobra.Command{execCommand(), runCommand(), shellCommand(), psCommand(), attachCommand(), killCommand()}
}

func psCommand() *cobra.Command {
	var out output.Format
	var all bool
	cmd := &cobra.Command{
		Use: "ps ID", Short: "List the processes started in a session", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			return output.ShowAll(out, c.ListProcesses(ctx, &coppicev1.ListProcessesRequest{Session: args[0], IncludeEnded: all}),
				[]string{"ID", "PID", "USER", "STATE", "EXIT", "STARTED", "COMMAND"}, processRow)
		}),
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, "also list those that have ended")
	return out.AddListFlags(cmd)
}

func processRow(p *coppicev1.Process) []string {
	state, code := "running", ""
	if exit := p.GetExit(); exit != nil {
		state, code = output.Word(exit.GetReason()), fmt.Sprint(exit.GetCode())
	}
	line := output.Truncate(strings.Join(p.GetCommand().GetArgs(), " "))
	return []string{p.GetId(), fmt.Sprint(p.GetPid()), p.GetCommand().GetUser(), state, code, output.Time(p.GetStartTime()), line}
}

func attachCommand() *cobra.Command {
	var input bool
	cmd := &cobra.Command{
		Use: "attach ID PROCESS", Short: "Show a process's output from the start, and wait for its end", Args: command.Args(2, 2),
		Long: "Show a process's output from the start, and exit as it does, or with 125 if Coppice failed.\n" +
			"Interrupting this leaves the process running. Of a command that has exited, it also\n" +
			"shows what the processes that it left behind have written since.",
		Annotations: map[string]string{command.RelaysExit: ""},
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			return newForeground(c, args[0]).attach(ctx, args[1], input)
		}),
	}
	cmd.Flags().BoolVarP(&input, "interactive", "i", false, "pass on standard input, to a process started with -i or -t")
	return cmd
}

func killCommand() *cobra.Command {
	var name string
	cmd := &cobra.Command{
		Use: "kill ID PROCESS", Short: "Signal a process and all that it started", Args: command.Args(2, 2),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			number := parseSignal(name)
			if number == 0 { // The API would treat 0 as SIGKILL.
				return fmt.Errorf("%q is not a signal: use a name such as TERM, or a number from 1 to 64", name)
			}
			_, err := command.Call(ctx, "waiting for "+args[0], c.Processes.SignalProcess,
				&coppicev1.SignalProcessRequest{Session: args[0], ProcessId: args[1], Signal: number})
			return err
		}),
	}
	cmd.Flags().StringVarP(&name, "signal", "s", "KILL", "the signal's name or number")
	return cmd
}
