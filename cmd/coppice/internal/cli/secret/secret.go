// Package secret holds the commands for secrets and their presets.
package secret

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/input"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Command returns `secret`.
func Command() *cobra.Command {
	return command.Parent("secret", "Keep secrets that sessions use and never see",
		setCommand(), connectCommand(), lsCommand(), rmCommand())
}

func setCommand() *cobra.Command {
	var out output.Format
	var totp bool
	cmd := &cobra.Command{
		Use: "set NAME", Short: "Make or replace a secret, whose value comes on standard input",
		Example: "  coppice secret set API_TOKEN --host api.example.com < token.txt\n  coppice create --secret API_TOKEN",
		Args: func(cmd *cobra.Command, args []string) error {
			// The usual error would quote the argument, which may be the secret.
			if len(args) != 1 || strings.Contains(args[0], "=") {
				return command.UsageError(cmd, errors.New("give a name alone: the value comes on standard input"))
			}
			return nil
		},
	}
	settings := addSecretFlags(cmd)
	cmd.Flags().BoolVar(&totp, "totp", false, "the value is the seed of one-time codes, and the present code is sent")
	cmd.RunE = command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
		secret, err := settings.secret(args[0])
		if err != nil {
			return err
		}
		if totp {
			secret.Kind = coppicev1.SecretKind_SECRET_KIND_TOTP
		}
		value, err := input.ReadSecret(ctx, "Value of "+args[0])
		if err != nil {
			return err
		}
		response, err := command.Call(ctx, "setting "+args[0], c.Secrets.SetSecret, &coppicev1.SetSecretRequest{Secret: secret, Value: value})
		if err != nil {
			return err
		}
		return out.ShowChange(response.GetSecret())
	})
	return out.AddFlags(cmd)
}

func lsCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "ls", Short: "List secrets, without their values", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			secrets, err := client.Collect(c.ListSecrets(ctx, nil))
			if err != nil {
				return err
			}
			list, rows := []any{}, [][]string{{"NAME", "SCOPE", "KIND", "HOSTS", "RATE", "EXPIRES", "UPDATED", "PROBLEM"}}
			for _, s := range secrets {
				list = append(list, output.JSONValue(s.ProtoReflect()))
				rows = append(rows, []string{s.GetName(), output.Scope(s.GetScope()), output.Word(s.GetKind()), formatHosts(s.GetBindings()),
					cliflag.FormatRate(s.GetRateLimit()), output.Time(s.GetExpireTime()), output.Time(s.GetUpdateTime()), s.GetProblem()})
			}
			if out.JSON {
				return output.PrintJSON(list)
			}
			return output.PrintTable(rows)
		}),
	})
}

func formatHosts(bindings []*coppicev1.Binding) string {
	var hosts []string
	for _, b := range bindings {
		hosts = append(hosts, strings.TrimSuffix(fmt.Sprint(b.GetHost(), ":", b.GetPort()), ":443"))
	}
	slices.Sort(hosts)
	return strings.Join(slices.Compact(hosts), ",")
}

func rmCommand() *cobra.Command {
	var scope cliflag.Scope
	cmd := command.Remove("rm NAME...", "Revoke secrets, in running sessions too", func(ctx context.Context, c *client.Client, name string) error {
		_, err := command.Call(ctx, "revoking "+name, c.Secrets.DeleteSecret, &coppicev1.DeleteSecretRequest{Name: name, Scope: scope.Value})
		return err
	})
	cmd.Flags().Var(&scope, "scope", "the scope that they were set in: "+cliflag.ScopeForms)
	return cmd
}
