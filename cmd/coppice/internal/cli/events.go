package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func eventsCommand() *cobra.Command {
	var out output
	request := &coppicev1.WatchEventsRequest{}
	command := &cobra.Command{
		Use: "events [ID]", Short: "Show what happened to one session or to all, oldest first", Args: arguments(0, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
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
	command.Flags().BoolVarP(&request.Follow, "follow", "f", false, "keep waiting for new events")
	command.Flags().StringVar(&request.After, "after", "", "start after this `cursor`, which --json shows")
	return out.addFlags(command)
}

// showEvent uses fixed widths, since the events to come cannot be measured.
func showEvent(out output, e *coppicev1.Event) error {
	if out.json {
		return printJSON(plain(e.ProtoReflect()), "")
	}
	details := e.GetSnapshotId() + " " + e.GetMessage()
	if e.GetRewound() != nil {
		details = fmt.Sprintf("%s (rewound %s)", strings.TrimSpace(details), formatSpan(e.GetRewound().AsDuration()))
	}
	return printLine(strings.TrimSpace(fmt.Sprintf("%s  %s  %-16s  %-12s  %s", formatTime(e.GetTime()), e.GetSessionId(),
		word(e.GetType()), cmp.Or(word(e.GetState()), "-"), strings.TrimSpace(details))))
}
