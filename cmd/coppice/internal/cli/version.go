package cli

import "github.com/spf13/cobra"

func versionCommand(version string) *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "version", Short: "Print this program's version", Args: arguments(0, 0),
		RunE: func(*cobra.Command, []string) error {
			if out.json {
				return printJSON(map[string]string{"version": version}, jsonIndent)
			}
			return printLine(version)
		},
	})
}
