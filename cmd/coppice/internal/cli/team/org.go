// Package team holds the commands for organisations, projects, users and their quotas.
package team

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Commands returns `org`, `project` and `user`.
func Commands() []*cobra.Command {
	return []*cobra.Command{orgCommand(), projectCommand(), userCommand()}
}

func orgCommand() *cobra.Command {
	return command.Parent("org", "Manage organisations, their quotas and their rates", orgCreateCommand(), orgLsCommand(), orgUpdateCommand(), orgRmCommand())
}

func addOrgFlags(cmd *cobra.Command, quota *quotaFlags, rates *coppicev1.Rates) *cobra.Command {
	quota.add(cmd.Flags(), true)
	cmd.Flags().Uint32Var(&rates.CallsPerSecond, "calls-per-second", 0, "calls to each scheduler")
	cmd.Flags().Uint32Var(&rates.CreatesPerMinute, "creates-per-minute", 0, "sessions made through each scheduler")
	return cmd
}

func orgCreateCommand() *cobra.Command {
	var out output.Format
	var quota quotaFlags
	var rates coppicev1.Rates
	return addOrgFlags(out.AddFlags(&cobra.Command{
		Use: "create NAME", Short: "Create an organisation, and print its first admin's key", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			request := &coppicev1.CreateOrganisationRequest{Name: args[0], Quota: quota.applyTo(nil), Rates: &rates}
			if _, err := c.Organisations.CreateOrganisation(ctx, request); err != nil {
				return err
			}
			made, err := c.Keys.CreateKey(ctx, &coppicev1.CreateKeyRequest{Organisation: args[0], Name: "first", Role: coppicev1.Role_ROLE_ADMIN})
			if err != nil {
				return fmt.Errorf("the organisation is there, but has no key; run `coppice key create first --org %s --role admin`: %w", args[0], err)
			}
			return out.ShowLine(made, made.GetSecret())
		}),
	}), &quota, &rates)
}

func orgLsCommand() *cobra.Command {
	var out output.Format
	return out.AddListFlags(&cobra.Command{
		Use: "ls", Short: "List organisations, with what they use of their quotas", Args: command.Args(0, 0),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return output.ShowNamed(out, c.ListOrganisations(ctx, nil), slices.Concat(usageHeader, []string{"TEMPLATES", "CALLS/S", "CREATES/MIN"}),
				func(org *coppicev1.Organisation) []string {
					return append(usageRow(org.GetName(), org.GetUsed(), org.GetQuota()), outOf(org.GetUsed().GetTemplates(), org.GetQuota().GetTemplates(), formatCount),
						formatLimit(org.GetRates().GetCallsPerSecond()), formatLimit(org.GetRates().GetCreatesPerMinute()))
				})
		}),
	})
}

func formatLimit(count uint32) string {
	if count == 0 {
		return "any"
	}
	return fmt.Sprint(count)
}

func orgUpdateCommand() *cobra.Command {
	var out output.Format
	var quota quotaFlags
	var rates coppicev1.Rates
	return addOrgFlags(out.AddFlags(&cobra.Command{
		Use: "update NAME", Short: "Change an organisation's quota or rates", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			found, err := c.Organisations.GetOrganisation(ctx, &coppicev1.GetOrganisationRequest{Name: args[0]})
			if err != nil {
				return err
			}
			old := found.GetOrganisation()
			updated, err := c.Organisations.UpdateOrganisation(ctx, &coppicev1.UpdateOrganisationRequest{
				Name: args[0], Quota: quota.applyTo(old.GetQuota()), Rates: &coppicev1.Rates{
					CallsPerSecond:   ifGiven(quota.flags, "calls-per-second", rates.GetCallsPerSecond(), old.GetRates().GetCallsPerSecond()),
					CreatesPerMinute: ifGiven(quota.flags, "creates-per-minute", rates.GetCreatesPerMinute(), old.GetRates().GetCreatesPerMinute()),
				},
			})
			if err != nil {
				return err
			}
			return out.ShowChange(updated.GetOrganisation())
		}),
	}), &quota, &rates)
}

func orgRmCommand() *cobra.Command {
	return command.Remove("rm NAME...", "Erase organisations that have no sessions or templates", func(ctx context.Context, c *client.Client, name string) error {
		_, err := c.Organisations.DeleteOrganisation(ctx, &coppicev1.DeleteOrganisationRequest{Name: name})
		return err
	})
}
