package host

import (
	"cmp"
	"context"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/hostsetup"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
	"github.com/coppice/coppice/cmd/coppice/internal/supervisor"
	"github.com/coppice/coppice/internal/config"
)

// Commands returns the commands that manage a stack on this machine.
func Commands() []*cobra.Command {
	return []*cobra.Command{upCommand(), downCommand(), doctorCommand(), backupCommand(createBackupCommand(), restoreBackupCommand()), volumeCommand(), serviceCommand(), superviseCommand()}
}

func superviseCommand() *cobra.Command {
	return stackCommand(&cobra.Command{Use: "supervise", Short: "Run the services for `coppice up`", Hidden: true},
		func(ctx context.Context, s *stack.Stack) error { return supervisor.Run(ctx, s, os.Stdout) })
}

// stackCommand adds --data-dir to cmd, and has it call run with that stack.
func stackCommand(cmd *cobra.Command, run func(context.Context, *stack.Stack) error) *cobra.Command {
	dataDir := cmd.Flags().String("data-dir", cmp.Or(strings.TrimRight(os.Getenv("COPPICE_DATA_DIR"), "\r\n"), client.DefaultDataDir), "the stack's `directory`")
	if cmd.Args == nil {
		cmd.Args = cobra.NoArgs
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		// File modes control what each service can reach, so they must not depend on the caller's umask.
		syscall.Umask(0o022)
		if err := os.Setenv("PATH", cmp.Or(os.Getenv("PATH"), "/usr/bin:/bin")+":/usr/sbin:/sbin"); err != nil {
			return err
		}
		s, err := stack.Open(*dataDir, os.Stderr)
		if err != nil {
			return err
		}
		ctx, stop := untilSignal(cmd.Context())
		defer stop()
		return run(ctx, s)
	}
	return cmd
}

// addStackFlags adds the flags that `up` shares with other commands, and returns what they fill
// in.
func addStackFlags(cmd *cobra.Command) *hostsetup.Options {
	o, flags := &hostsetup.Options{}, cmd.Flags()
	flags.StringVar(&o.Listen, "listen", "", "the API's `HOST:PORT`, or with --join the node's; port 0 picks a free one (default "+config.Default().Scheduler.Listen+")")
	flags.StringVar(&o.EdgeListen, "edge-listen", "", "the `HOST:PORT` for sessions' ports, E2B's API and MCP (default the API's port plus 3, on loopback)")
	flags.StringVar(&o.FleetListen, "fleet", "", "run only the control plane, and serve nodes at `HOST:PORT`")
	flags.StringSliceVar(&o.Join, "join", nil, "run only a node, of the fleet whose control hosts are at `HOST:PORT,...`")
	flags.StringVar(&o.Token, "token", "", "the `token` to join with, needed once (default $COPPICE_JOIN_TOKEN)")
	flags.StringVar(&o.NodeID, "node-id", "", "the node's `id` (default the host's name in a fleet)")
	flags.StringVar(&o.Isolation, "isolation", "", "the isolation `driver`: auto, firecracker or gvisor (default auto)")
	flags.StringVar(&o.ConfigFile, "config", "", "a YAML `file` of settings")
	flags.StringArrayVar(&o.EgressResolve, "egress-resolve", nil, "send a name's traffic to an internal address, as `NAME:PORT=IP:PORT` (repeatable)")
	flags.StringArrayVar(&o.EgressCAFiles, "egress-ca", nil, "trust the authority in this PEM `file` for upstream hosts (repeatable)")
	flags.Var((*volumeSize)(&o.VolumeSize), "volume-size", "make or grow the btrfs file to this size (default 80% of the free space)")
	return o
}
