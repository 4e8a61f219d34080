// Package stack runs all of Coppice on one machine: up, down and doctor.
//
// `up` prepares a runtime directory, and starts a supervisor process that runs the
// services from it. docs/one-machine.md describes the result. `service` prepares the same
// for services that something else runs: see docs/services.md.
package stack

import (
	"cmp"
	"context"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
)

// Commands returns the commands that manage a stack.
func Commands() []*cobra.Command {
	return []*cobra.Command{upCommand(), downCommand(), doctorCommand(), backupCommand(), volumeCommand(), serviceCommand(), superviseCommand()}
}

func upCommand() *cobra.Command {
	var flags options
	var detach bool
	cmd := stackCommand(&cobra.Command{
		Use:   "up",
		Short: "Run Coppice on this machine",
		Long: "Run Coppice on this machine. It needs root, and builds the base template on first use.\n" +
			"With --fleet or --join it is one host of several.\n" +
			"Without --detach it stays in the foreground, and Ctrl-C does what `coppice down` does.",
	}, func(ctx context.Context, s *stack) error { return s.up(ctx, flags, detach) })
	flags.register(cmd)
	cmd.Flags().BoolVarP(&detach, "detach", "d", false, "return once a create would succeed")
	cmd.Flags().BoolVar(&flags.restart, "restart", false, "replace a running stack's services with the installed programs and these settings; sandboxes run on")
	return cmd
}

func downCommand() *cobra.Command {
	var force bool
	cmd := stackCommand(&cobra.Command{
		Use:   "down",
		Short: "Suspend every session and stop Coppice on this machine",
		Long: "Suspend every session and stop Coppice on this machine. In a fleet, a node's sessions move\n" +
			"to other nodes where they can, and a control host stops without touching any.",
	}, func(ctx context.Context, s *stack) error { return s.down(ctx, force) })
	cmd.Flags().BoolVar(&force, "force", false, "go on if a session cannot be suspended; it keeps its disk and loses its processes")
	return cmd
}

func doctorCommand() *cobra.Command {
	var flags options
	var asJSON bool
	cmd := stackCommand(&cobra.Command{
		Use:   "doctor",
		Short: "Check that this machine can run Coppice, and with which isolation",
	}, func(ctx context.Context, s *stack) error { return s.doctor(ctx, flags, asJSON) })
	flags.register(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func superviseCommand() *cobra.Command {
	return stackCommand(&cobra.Command{Use: "supervise", Short: "Run the services for `coppice up`", Hidden: true},
		func(ctx context.Context, s *stack) error { return s.supervise(ctx) })
}

func parentCommand(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

// stackCommand makes cmd act on the stack that --data-dir names.
func stackCommand(cmd *cobra.Command, run func(context.Context, *stack) error) *cobra.Command {
	dataDir := cmd.Flags().String("data-dir", cmp.Or(strings.TrimRight(os.Getenv("COPPICE_DATA_DIR"), "\r\n"), client.DefaultDataDir), "the stack's `directory`")
	if cmd.Args == nil {
		cmd.Args = cobra.NoArgs
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// Modes decide what each service can reach, so the caller's umask must not.
		syscall.Umask(0o022)
		if err := os.Setenv("PATH", cmp.Or(os.Getenv("PATH"), "/usr/bin:/bin")+":/usr/sbin:/sbin"); err != nil {
			return err
		}
		s, err := open(*dataDir, cmd.OutOrStdout(), cmd.ErrOrStderr())
		if err != nil {
			return err
		}
		ctx, stop := untilSignal(cmd.Context())
		defer stop()
		return run(ctx, s)
	}
	return cmd
}

func untilSignal(ctx context.Context) (context.Context, context.CancelFunc) {
	signals := []os.Signal{syscall.SIGINT, syscall.SIGTERM}
	// Under nohup, a hang-up stays ignored.
	if !signal.Ignored(syscall.SIGHUP) {
		signals = append(signals, syscall.SIGHUP)
	}
	return signal.NotifyContext(ctx, signals...)
}
