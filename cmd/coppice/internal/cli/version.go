package cli

import (
	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
)

func versionCommand(version string) *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "version", Short: "Print this program's version", Args: command.Args(0, 0),
		RunE: func(*cobra.Command, []string) error {
			if out.JSON {
				return output.PrintJSON(map[string]string{"version": version})
			}
			return output.PrintLine(version)
		},
	})
}
