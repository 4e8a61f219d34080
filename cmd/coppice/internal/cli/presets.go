package cli

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/preset"
)

func presetCommand() *cobra.Command {
	var out output
	return parentCommand("preset", "See the services that `--allow @NAME` and `secret set --preset` know", out.addFlags(&cobra.Command{
		Use: "ls", Short: "List presets, with their hosts", Args: arguments(0, 0),
		RunE: func(*cobra.Command, []string) error {
			if out.json {
				return printJSON(preset.All(), jsonIndent)
			}
			rows := [][]string{{"PRESET", "HOST", "SECRET-GOES-IN", "ABOUT"}}
			for _, name := range preset.Names() {
				for _, host := range preset.All()[name].Hosts {
					places := append([]string{}, host.Headers...)
					if host.Basic {
						places = append(places, "basic")
					}
					if host.Query != "" {
						places = append(places, "?"+host.Query)
					}
					rows = append(rows, []string{name, host.Name, strings.Join(places, ","), preset.All()[name].About})
				}
			}
			return printTable(rows)
		},
	}))
}
