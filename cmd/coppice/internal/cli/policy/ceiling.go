package policy

import (
	"context"
	"errors"
	"os"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/input"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func ceilingCommand() *cobra.Command {
	return command.Parent("ceiling", "Manage the organisation's own policy, which no session can widen", ceilingSetCommand(), ceilingShowCommand(), &cobra.Command{
		Use: "rm", Short: "Leave each session to its own policy", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			_, err := command.Call(ctx, "deleting the ceiling", c.Policies.DeleteCeiling, &coppicev1.DeleteCeilingRequest{})
			return err
		}),
	})
}

func ceilingSetCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "set (NAME | FILE.rego)", Short: "Make a copy of a policy the ceiling; all sessions follow at once", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			request := &coppicev1.SetCeilingRequest{Policy: &coppicev1.SetCeilingRequest_Name{Name: args[0]}}
			if isPolicyFile(args[0]) || args[0] == "-" {
				source, err := input.ReadText(args[0])
				if err != nil {
					return err
				}
				request.Policy = &coppicev1.SetCeilingRequest_Source{Source: string(source)}
			}
			response, err := command.Call(ctx, "setting the ceiling", c.Policies.SetCeiling, request)
			if err != nil {
				return err
			}
			return out.ShowChange(response.GetPolicy())
		}),
	})
}

func ceilingShowCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "show", Short: "Print the ceiling's Rego", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			response, err := command.Call(ctx, "reading the ceiling", c.Policies.GetCeiling, &coppicev1.GetCeilingRequest{})
			switch {
			case err != nil:
				return err
			case response.GetPolicy() == nil:
				return errors.New("the organisation has no ceiling: an admin sets one with `coppice policy ceiling set`")
			case out.JSON:
				return out.ShowChange(response.GetPolicy())
			}
			_, err = os.Stdout.WriteString(response.GetPolicy().GetSource())
			return err
		}),
	})
}
