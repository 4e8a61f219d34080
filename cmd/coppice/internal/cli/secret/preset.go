package secret

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/cmd/coppice/internal/preset"
)

// PresetCommand returns `preset`.
func PresetCommand() *cobra.Command {
	var out output.Format
	return command.Parent("preset", "See the services that `--allow @NAME` and `secret set --preset` know", out.AddFlags(&cobra.Command{
		Use: "ls", Short: "List presets, with their hosts", Args: command.Args(0, 0),
		RunE: func(*cobra.Command, []string) error {
			if out.JSON {
				return output.PrintJSON(preset.All())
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
			return output.PrintTable(rows)
		},
	}))
}
