// Package key holds the commands for API keys and session tokens.
package key

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const orgUsage = "another organisation than your own, for the operator"

// Command returns `key`.
func Command() *cobra.Command {
	return command.Parent("key", "Manage API keys and session tokens", createCommand(), lsCommand(), revokeCommand(), tokenCommand())
}

func addRoleFlag(flags *pflag.FlagSet, role *coppicev1.Role, choices string) {
	flags.Func("role", "the `role`: "+choices+" (default developer)", func(text string) error {
		if *role = coppicev1.Role(coppicev1.Role_value["ROLE_"+strings.ToUpper(text)]); *role == 0 || !strings.Contains(choices, output.Word(*role)) {
			return errors.New("write " + choices)
		}
		return nil
	})
}

func createCommand() *cobra.Command {
	var out output.Format
	var request coppicev1.CreateKeyRequest
	cmd := out.AddFlags(&cobra.Command{
		Use: "create NAME", Short: "Create a key, and print it this once", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Name = args[0]
			made, err := c.Keys.CreateKey(ctx, &request)
			if err != nil {
				return err
			}
			return out.ShowLine(made, made.GetSecret())
		}),
	})
	addRoleFlag(cmd.Flags(), &request.Role, "viewer, developer, approver or admin")
	cliflag.AddTTL(cmd.Flags(), &request.Ttl, "such as 90d (default for ever)")
	cmd.Flags().StringVar(&request.User, "user", "", "the user that it belongs to")
	cmd.Flags().StringVar(&request.Project, "project", "", "the only project whose sessions it sees")
	cmd.Flags().StringVar(&request.Organisation, "org", "", orgUsage)
	return cmd
}

func lsCommand() *cobra.Command {
	var out output.Format
	var request coppicev1.ListKeysRequest
	cmd := out.AddListFlags(&cobra.Command{
		Use: "ls", Short: "List keys", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return output.ShowAll(out, c.ListKeys(ctx, &request), []string{"ID", "NAME", "ROLE", "USER", "PROJECT", "STATE", "ENDS"}, func(k *coppicev1.Key) []string {
				state := "good"
				if k.GetRevokeTime() != nil {
					state = "revoked"
				} else if k.GetExpireTime() != nil && time.Now().After(k.GetExpireTime().AsTime()) {
					state = "expired"
				}
				return []string{k.GetId(), k.GetName(), output.Word(k.GetRole()), k.GetUser(), k.GetProject(), state, output.Time(cmp.Or(k.GetRevokeTime(), k.GetExpireTime()))}
			})
		}),
	})
	cmd.Flags().StringVar(&request.Organisation, "org", "", orgUsage)
	return cmd
}

func revokeCommand() *cobra.Command {
	var org string
	cmd := command.Remove("revoke KEY-ID...", "End keys, and the tokens that were made with them", func(ctx context.Context, c *client.Client, id string) error {
		// The secret is accepted too, because somebody who finds a leaked key does not know its id.
		if !ids.Key.Is(id) && !ids.Token.Is(id) {
			id = apikey.ID(id)
		}
		_, err := c.Keys.RevokeKey(ctx, &coppicev1.RevokeKeyRequest{KeyId: id, Organisation: org})
		return err
	})
	cmd.Flags().StringVar(&org, "org", "", orgUsage)
	return cmd
}

func tokenCommand() *cobra.Command {
	var out output.Format
	var request coppicev1.CreateSessionTokenRequest
	cmd := out.AddFlags(&cobra.Command{
		Use: "token ID", Short: "Print a short-lived key for one session", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Session = args[0]
			made, err := c.Keys.CreateSessionToken(ctx, &request)
			if err != nil {
				return err
			}
			return out.ShowLine(made, made.GetSecret())
		}),
	})
	addRoleFlag(cmd.Flags(), &request.Role, "viewer or developer")
	cliflag.AddTTL(cmd.Flags(), &request.Ttl, "up to 1d (default 1h)")
	return cmd
}

// WhoamiCommand returns `whoami`.
func WhoamiCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "whoami", Short: "Say whose key is in use", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			found, err := c.Keys.GetCaller(ctx, &coppicev1.GetCallerRequest{})
			if err != nil {
				return err
			}
			who := found.GetCaller()
			return out.ShowTable(found, [][]string{
				{"ORGANISATION", "KEY", "NAME", "ROLE", "USER", "PROJECT", "SESSION", "ENDS"},
				{who.GetOrganisation(), who.GetKeyId(), who.GetKeyName(), output.Word(who.GetRole()), who.GetUser(), who.GetProject(), who.GetSessionId(), output.Time(found.GetExpireTime())},
			})
		}),
	})
}
