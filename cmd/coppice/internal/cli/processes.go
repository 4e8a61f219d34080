package cli

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func psCommand() *cobra.Command {
	var out output
	var all bool
	command := &cobra.Command{
		Use: "ps ID", Short: "List the processes started in a session", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			return showAll(out, c.ListProcesses(ctx, &coppicev1.ListProcessesRequest{Session: args[0], IncludeEnded: all}),
				[]string{"ID", "PID", "USER", "STATE", "EXIT", "STARTED", "COMMAND"}, processRow)
		}),
	}
	command.Flags().BoolVarP(&all, "all", "a", false, "also list those that have ended")
	return out.addListFlags(command)
}

func processRow(p *coppicev1.Process) []string {
	state, code := "running", ""
	if exit := p.GetExit(); exit != nil {
		state, code = word(exit.GetReason()), fmt.Sprint(exit.GetCode())
	}
	line := abridge(strings.Join(p.GetCommand().GetArgs(), " "))
	return []string{p.GetId(), fmt.Sprint(p.GetPid()), p.GetCommand().GetUser(), state, code, formatTime(p.GetStartTime()), line}
}

func attachCommand() *cobra.Command {
	var input bool
	command := &cobra.Command{
		Use: "attach ID PROCESS", Short: "Show a process's output from the start, and wait for its end", Args: arguments(2, 2),
		Long: "Show a process's output from the start, and exit as it does, or with 125 if Coppice failed.\n" +
			"Interrupting this leaves the process running. Of a command that has exited, it also\n" +
			"shows what the processes that it left behind have written since.",
		Annotations: map[string]string{relaysExit: ""},
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			return newForeground(c, args[0]).attach(ctx, args[1], input)
		}),
	}
	command.Flags().BoolVarP(&input, "interactive", "i", false, "pass on standard input, to a process started with -i or -t")
	return command
}

func killCommand() *cobra.Command {
	var name string
	command := &cobra.Command{
		Use: "kill ID PROCESS", Short: "Signal a process and all that it started", Args: arguments(2, 2),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			number, err := strconv.ParseUint(name, 10, 32)
			if err != nil {
				number = uint64(unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")))
			}
			if number == 0 { // the API would take it for SIGKILL
				return fmt.Errorf("%q is not a signal: use a name such as TERM, or a number from 1 to 64", name)
			}
			_, err = call(ctx, "waiting for "+args[0], c.Processes.SignalProcess,
				&coppicev1.SignalProcessRequest{Session: args[0], ProcessId: args[1], Signal: uint32(number)})
			return err
		}),
	}
	command.Flags().StringVarP(&name, "signal", "s", "KILL", "the signal's name or number")
	return command
}
