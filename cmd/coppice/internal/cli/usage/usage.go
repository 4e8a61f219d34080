// Package usage holds the command that shows an organisation's usage.
package usage

import (
	"context"
	"fmt"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// usagePeriods has, for each value of --by, how far back to look and how to name a period.
var usagePeriods = map[string]struct {
	period   coppicev1.UsagePeriod
	lookBack time.Duration
	layout   string
}{
	"day":  {coppicev1.UsagePeriod_USAGE_PERIOD_DAY, 30 * cliflag.Day, time.DateOnly},
	"hour": {coppicev1.UsagePeriod_USAGE_PERIOD_HOUR, cliflag.Day, "2006-01-02 15:04"},
}

// Command returns `usage`.
func Command() *cobra.Command {
	var out output.Format
	var org, by string
	var all bool
	since, until := cliflag.Time{Ago: true}, cliflag.Time{Ago: true}
	cmd := out.AddFlags(&cobra.Command{
		Use: "usage", Short: "Show an organisation's processor time, memory and stored bytes", Args: command.Args(0, 0),
		Long: "Show an organisation's processor time, memory and stored bytes, by day or hour of UTC.",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) (err error) {
			chosen, ok := usagePeriods[by]
			if !ok {
				return fmt.Errorf("--by must be day or hour, and not %q", by)
			}
			if since.Value == nil && until.Value == nil {
				since.Value = timestamppb.New(time.Now().Add(-chosen.lookBack))
			}
			orgs := []*coppicev1.Organisation{{Name: org}}
			if all {
				if orgs, err = client.Collect(c.ListOrganisations(ctx, nil)); err != nil {
					return err
				}
			}
			var usage []*coppicev1.Usage
			for _, one := range orgs {
				own, err := client.Collect(c.ListUsage(ctx, &coppicev1.ListUsageRequest{Organisation: one.GetName(), Period: chosen.period, StartTime: since.Value, EndTime: until.Value}))
				if err != nil {
					return err
				}
				usage = append(usage, own...)
			}
			return showUsage(out, usage, chosen.layout)
		}),
	})
	flags := cmd.Flags()
	flags.StringVar(&by, "by", "day", "the length of a period: day or hour")
	flags.Var(&since, "since", "from the period that holds this, such as 7d or 2030-01-01T00:00Z (default 30d, or by hour 1d)")
	flags.Var(&until, "until", "only periods that began before this")
	flags.StringVar(&org, "org", "", "another organisation's, for the operator")
	flags.BoolVar(&all, "all", false, "every organisation's, for the operator")
	cmd.MarkFlagsMutuallyExclusive("org", "all")
	return cmd
}

func showUsage(out output.Format, usage []*coppicev1.Usage, layout string) error {
	list, rows := []any{}, [][]string{{"ORGANISATION", "PERIOD (UTC)", "CPU SECONDS", "MEMORY GIB-HOURS", "STORED"}}
	for _, one := range usage {
		list = append(list, output.JSONValue(one.ProtoReflect()))
		rows = append(rows, []string{
			one.GetOrganisation(), one.GetStartTime().AsTime().Format(layout), fmt.Sprintf("%.1f", one.GetCpuSeconds()),
			fmt.Sprintf("%.3f", one.GetMemoryByteSeconds()/units.GiB/time.Hour.Seconds()), units.BytesSize(float64(one.GetStoredBytes())),
		})
	}
	if out.JSON {
		return output.PrintJSON(list)
	}
	return output.PrintTable(rows)
}
