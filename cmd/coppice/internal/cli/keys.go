package cli

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/ids"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const orgUsage = "another organisation than your own, for the operator"

func keyCommand() *cobra.Command {
	return parentCommand("key", "Manage API keys and session tokens", keyCreateCommand(), keyLsCommand(), keyRevokeCommand(), keyTokenCommand())
}

func addRoleFlag(flags *pflag.FlagSet, role *coppicev1.Role, choices string) {
	flags.Func("role", "the `role`: "+choices+" (default developer)", func(text string) error {
		if *role = coppicev1.Role(coppicev1.Role_value["ROLE_"+strings.ToUpper(text)]); *role == 0 || !strings.Contains(choices, word(*role)) {
			return errors.New("write " + choices)
		}
		return nil
	})
}

func addTTLFlag(flags *pflag.FlagSet, ttl **durationpb.Duration, usage string) {
	flags.Func("ttl", "the `span` that it is good for, "+usage, func(text string) error {
		span, ok := parseSpan(text)
		if *ttl = durationpb.New(span); !ok {
			return errors.New("write a span such as 30m or 7d")
		}
		return nil
	})
}

func keyCreateCommand() *cobra.Command {
	var out output
	var request coppicev1.CreateKeyRequest
	command := out.addFlags(&cobra.Command{
		Use: "create NAME", Short: "Create a key, and print it this once", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Name = args[0]
			made, err := c.Keys.CreateKey(ctx, &request)
			if err != nil {
				return err
			}
			return out.showLine(made, made.GetSecret())
		}),
	})
	addRoleFlag(command.Flags(), &request.Role, "viewer, developer, approver or admin")
	addTTLFlag(command.Flags(), &request.Ttl, "such as 90d (default for ever)")
	command.Flags().StringVar(&request.User, "user", "", "the user that it belongs to")
	command.Flags().StringVar(&request.Project, "project", "", "the only project whose sessions it sees")
	command.Flags().StringVar(&request.Organisation, "org", "", orgUsage)
	return command
}

func keyLsCommand() *cobra.Command {
	var out output
	var request coppicev1.ListKeysRequest
	command := out.addListFlags(&cobra.Command{
		Use: "ls", Short: "List keys", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return showAll(out, c.ListKeys(ctx, &request), []string{"ID", "NAME", "ROLE", "USER", "PROJECT", "STATE", "ENDS"}, func(k *coppicev1.Key) []string {
				state := "good"
				if k.GetRevokeTime() != nil {
					state = "revoked"
				} else if k.GetExpireTime() != nil && time.Now().After(k.GetExpireTime().AsTime()) {
					state = "expired"
				}
				return []string{k.GetId(), k.GetName(), word(k.GetRole()), k.GetUser(), k.GetProject(), state, formatTime(cmp.Or(k.GetRevokeTime(), k.GetExpireTime()))}
			})
		}),
	})
	command.Flags().StringVar(&request.Organisation, "org", "", orgUsage)
	return command
}

func keyRevokeCommand() *cobra.Command {
	var org string
	command := removeCommand("revoke KEY-ID...", "End keys, and the tokens that were made with them", func(ctx context.Context, c *client.Client, id string) error {
		// Whoever has found a leaked key has its secret, and not its id.
		if !ids.Key.Is(id) && !ids.Token.Is(id) {
			id = apikey.ID(id)
		}
		_, err := c.Keys.RevokeKey(ctx, &coppicev1.RevokeKeyRequest{KeyId: id, Organisation: org})
		return err
	})
	command.Flags().StringVar(&org, "org", "", orgUsage)
	return command
}

func keyTokenCommand() *cobra.Command {
	var out output
	var request coppicev1.CreateSessionTokenRequest
	command := out.addFlags(&cobra.Command{
		Use: "token ID", Short: "Print a short-lived key for one session", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Session = args[0]
			made, err := c.Keys.CreateSessionToken(ctx, &request)
			if err != nil {
				return err
			}
			return out.showLine(made, made.GetSecret())
		}),
	})
	addRoleFlag(command.Flags(), &request.Role, "viewer or developer")
	addTTLFlag(command.Flags(), &request.Ttl, "up to 1d (default 1h)")
	return command
}

func whoamiCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "whoami", Short: "Say whose key is in use", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			found, err := c.Keys.GetCaller(ctx, &coppicev1.GetCallerRequest{})
			if err != nil {
				return err
			}
			who := found.GetCaller()
			return out.showTable(found, [][]string{
				{"ORGANISATION", "KEY", "NAME", "ROLE", "USER", "PROJECT", "SESSION", "ENDS"},
				{who.GetOrganisation(), who.GetKeyId(), who.GetKeyName(), word(who.GetRole()), who.GetUser(), who.GetProject(), who.GetSessionId(), formatTime(found.GetExpireTime())},
			})
		}),
	})
}
