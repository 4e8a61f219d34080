package approval

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func settingsCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "settings", Short: "Show the timeout, the webhook, and why its last post failed", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			response, err := command.Call(ctx, "reading the settings", c.Approvals.GetApprovalSettings, &coppicev1.GetApprovalSettingsRequest{})
			if err != nil {
				return err
			}
			settings := response.GetSettings()
			return out.ShowTable(settings, [][]string{
				{"timeout", output.Duration(settings.GetTimeout().AsDuration())}, {"webhook", settings.GetWebhook().GetUrl()}, {"problem", settings.GetWebhook().GetProblem()},
			})
		}),
	})
}

func timeoutCommand() *cobra.Command {
	return &cobra.Command{
		Use: "timeout SPAN", Short: "Set how long new requests wait for an answer", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			span, ok := cliflag.ParseDuration(args[0])
			if !ok || span < time.Second || span > 24*time.Hour {
				return errors.New("the timeout must be a span from 1s to 24h, such as 15m")
			}
			_, err := command.Call(ctx, "setting the timeout", c.Approvals.SetApprovalTimeout, &coppicev1.SetApprovalTimeoutRequest{Timeout: durationpb.New(span)})
			return err
		}),
	}
}

func webhookCommand() *cobra.Command {
	var out output.Format
	return command.Parent("webhook", "Have approvals posted to a URL", out.AddFlags(&cobra.Command{
		Use: "set URL", Short: "Set the webhook, and print the new secret that its posts are signed with", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := command.Call(ctx, "setting the webhook", c.Approvals.SetWebhook, &coppicev1.SetWebhookRequest{Url: args[0]})
			if err != nil {
				return err
			}
			return out.ShowLine(response, response.GetSecret())
		}),
	}), &cobra.Command{
		Use: "rm", Short: "Stop posting", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			_, err := command.Call(ctx, "deleting the webhook", c.Approvals.DeleteWebhook, &coppicev1.DeleteWebhookRequest{})
			return err
		}),
	})
}
