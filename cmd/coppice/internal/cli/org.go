package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func orgCommand() *cobra.Command {
	return parentCommand("org", "Manage organisations, their quotas and their rates", orgCreateCommand(), orgLsCommand(), orgUpdateCommand(), orgRmCommand())
}

func addOrgFlags(command *cobra.Command, quota *quotaFlags, rates *coppicev1.Rates) *cobra.Command {
	quota.add(command.Flags(), true)
	command.Flags().Uint32Var(&rates.CallsPerSecond, "calls-per-second", 0, "calls to each scheduler")
	command.Flags().Uint32Var(&rates.CreatesPerMinute, "creates-per-minute", 0, "sessions made through each scheduler")
	return command
}

func orgCreateCommand() *cobra.Command {
	var out output
	var quota quotaFlags
	var rates coppicev1.Rates
	return addOrgFlags(out.addFlags(&cobra.Command{
		Use: "create NAME", Short: "Create an organisation, and print its first admin's key", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			request := &coppicev1.CreateOrganisationRequest{Name: args[0], Quota: quota.over(nil), Rates: &rates}
			if _, err := c.Organisations.CreateOrganisation(ctx, request); err != nil {
				return err
			}
			made, err := c.Keys.CreateKey(ctx, &coppicev1.CreateKeyRequest{Organisation: args[0], Name: "first", Role: coppicev1.Role_ROLE_ADMIN})
			if err != nil {
				return fmt.Errorf("the organisation is there, but has no key; run `coppice key create first --org %s --role admin`: %w", args[0], err)
			}
			return out.showLine(made, made.GetSecret())
		}),
	}), &quota, &rates)
}

func orgLsCommand() *cobra.Command {
	var out output
	return out.addListFlags(&cobra.Command{
		Use: "ls", Short: "List organisations, with what they use of their quotas", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			return showNamed(out, c.ListOrganisations(ctx, nil), slices.Concat(usageHeader, []string{"TEMPLATES", "CALLS/S", "CREATES/MIN"}),
				func(org *coppicev1.Organisation) []string {
					return append(usageRow(org.GetName(), org.GetUsed(), org.GetQuota()), outOf(org.GetUsed().GetTemplates(), org.GetQuota().GetTemplates(), formatCount),
						formatMost(org.GetRates().GetCallsPerSecond()), formatMost(org.GetRates().GetCreatesPerMinute()))
				})
		}),
	})
}

func formatMost(count uint32) string {
	if count == 0 {
		return "any"
	}
	return fmt.Sprint(count)
}

func orgUpdateCommand() *cobra.Command {
	var out output
	var quota quotaFlags
	var rates coppicev1.Rates
	return addOrgFlags(out.addFlags(&cobra.Command{
		Use: "update NAME", Short: "Change an organisation's quota or rates", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			found, err := c.Organisations.GetOrganisation(ctx, &coppicev1.GetOrganisationRequest{Name: args[0]})
			if err != nil {
				return err
			}
			old := found.GetOrganisation()
			updated, err := c.Organisations.UpdateOrganisation(ctx, &coppicev1.UpdateOrganisationRequest{
				Name: args[0], Quota: quota.over(old.GetQuota()), Rates: &coppicev1.Rates{
					CallsPerSecond:   ifGiven(quota.flags, "calls-per-second", rates.GetCallsPerSecond(), old.GetRates().GetCallsPerSecond()),
					CreatesPerMinute: ifGiven(quota.flags, "creates-per-minute", rates.GetCreatesPerMinute(), old.GetRates().GetCreatesPerMinute()),
				},
			})
			if err != nil {
				return err
			}
			return out.showChange(updated.GetOrganisation())
		}),
	}), &quota, &rates)
}

func orgRmCommand() *cobra.Command {
	return removeCommand("rm NAME...", "Erase organisations that have no sessions or templates", func(ctx context.Context, c *client.Client, name string) error {
		_, err := c.Organisations.DeleteOrganisation(ctx, &coppicev1.DeleteOrganisationRequest{Name: name})
		return err
	})
}
