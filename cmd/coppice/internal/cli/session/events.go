package session

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func eventsCommand() *cobra.Command {
	var out output.Format
	request := &coppicev1.WatchEventsRequest{}
	cmd := &cobra.Command{
		Use: "events [ID]", Short: "Show what happened to one session or to all, oldest first", Args: command.Args(0, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			if len(args) > 0 {
				request.Session = args[0]
			}
			for event, err := range c.WatchEvents(ctx, request) {
				if err != nil {
					return err
				}
				if err := showEvent(out, event); err != nil {
					return err
				}
			}
			return nil
		}),
	}
	cmd.Flags().BoolVarP(&request.Follow, "follow", "f", false, "keep waiting for new events")
	cmd.Flags().StringVar(&request.After, "after", "", "start after this `cursor`, which --json shows")
	return out.AddFlags(cmd)
}

// showEvent uses fixed column widths, because later events cannot be measured in advance.
func showEvent(out output.Format, e *coppicev1.Event) error {
	if out.JSON {
		return output.PrintJSONLine(e)
	}
	details := e.GetSnapshotId() + " " + e.GetMessage()
	if e.GetRewound() != nil {
		details = fmt.Sprintf("%s (rewound %s)", strings.TrimSpace(details), output.Duration(e.GetRewound().AsDuration()))
	}
	return output.PrintLine(strings.TrimSpace(fmt.Sprintf("%s  %s  %-16s  %-12s  %s", output.Time(e.GetTime()), e.GetSessionId(),
		output.Word(e.GetType()), cmp.Or(output.Word(e.GetState()), "-"), strings.TrimSpace(details))))
}
