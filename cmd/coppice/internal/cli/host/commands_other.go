//go:build !linux

package host

import (
	"fmt"

	"github.com/spf13/cobra"
)

// Commands returns the same commands as on Linux, so that each can explain why it does not run.
func Commands() []*cobra.Command {
	return []*cobra.Command{
		linuxOnly("up"), linuxOnly("down"), linuxOnly("doctor"),
		backupCommand(linuxOnly("create"), linuxOnly("restore")),
		linuxOnly("volume"), linuxOnly("service"),
	}
}

func linuxOnly(name string) *cobra.Command {
	return &cobra.Command{
		Use: name, Short: "(only on a Linux host)", DisableFlagParsing: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return fmt.Errorf("`%s` manages a Coppice host, and hosts run only on Linux: run it there. "+
				"To use that host from here, set COPPICE_ADDR and COPPICE_API_KEY", cmd.CommandPath())
		},
	}
}
