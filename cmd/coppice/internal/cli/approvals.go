package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func approvalsCommand() *cobra.Command {
	return parentCommand("approvals", "Answer the requests that a policy holds for a person",
		approvalsLsCommand(), approvalsShowCommand(), approveCommand(), denyCommand(), approvalsWatchCommand(),
		approvalSettingsCommand(), approvalTimeoutCommand(), webhookCommand())
}

func approvalsLsCommand() *cobra.Command {
	var out output
	var all bool
	command := &cobra.Command{
		Use: "ls [ID]", Short: "List the pending approvals of one session or of all, newest first", Args: arguments(0, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			request := &coppicev1.ListApprovalsRequest{Session: strings.Join(args, "")}
			if !all {
				request.State = coppicev1.ApprovalState_APPROVAL_STATE_PENDING
			}
			return showAll(out, c.ListApprovals(ctx, request), []string{"ID", "STATE", "SESSION", "ASKED", "REQUEST"}, approvalRow)
		}),
	}
	command.Flags().BoolVarP(&all, "all", "a", false, "also those that were answered or have expired")
	return out.addListFlags(command)
}

func approvalRow(a *coppicev1.Approval) []string {
	return []string{a.GetId(), word(a.GetState()), cmp.Or(a.GetSessionName(), a.GetSessionId()), formatTime(a.GetCreateTime()), abridge(a.GetRequest().GetSummary())}
}

func approvalsWatchCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "watch [ID]", Short: "Print a line for each approval that is pending, and again when it is answered", Args: arguments(0, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			for a, err := range c.WatchApprovals(ctx, strings.Join(args, "")) {
				if err == nil && out.json {
					err = printJSON(plain(a.ProtoReflect()), "")
				} else if err == nil {
					err = printTable([][]string{approvalRow(a)})
				}
				if err != nil {
					return err
				}
			}
			return nil
		}),
	})
}

func approvalsShowCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "show APPROVAL", Short: "Show the request that an approval is about", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := call(ctx, "reading "+args[0], c.Approvals.GetApproval, &coppicev1.GetApprovalRequest{Id: args[0]})
			if err != nil {
				return err
			}
			return out.showTable(response.GetApproval(), approvalRows(response.GetApproval()))
		}),
	})
}

func approvalRows(a *coppicev1.Approval) (rows [][]string) {
	// Each line of a text is set in, so that none of an agent's can pass for a row.
	add := func(name, text string) {
		for line := range strings.Lines(text) {
			rows, name = append(rows, []string{name, cmp.Or(strings.TrimSuffix(line, "\n"), " ")}), " "
		}
	}
	add("id", a.GetId())
	add("state", word(a.GetState()))
	add("session", strings.TrimSpace(a.GetSessionId()+" "+a.GetSessionName()))
	add("summary", a.GetRequest().GetSummary())
	add("rule", strings.TrimSuffix(a.GetDecision().GetRule()+": "+a.GetDecision().GetReason(), ": "))
	add("asked", formatTime(a.GetCreateTime())+byParty(a.GetRequester()))
	if a.GetState() == coppicev1.ApprovalState_APPROVAL_STATE_PENDING {
		add("expires", formatTime(a.GetExpireTime()))
	}
	add("answered", formatTime(a.GetDecideTime())+byParty(a.GetDecider()))
	add("reason", a.GetReason())
	add("used", formatTime(a.GetUseTime()))
	if scopes := strings.Join(a.GetRequest().GetScopes(), "\n"); a.GetForSession() {
		add("for the session", scopes)
	} else if a.GetState() == coppicev1.ApprovalState_APPROVAL_STATE_PENDING && a.GetSessionId() != "" {
		add("--session allows", scopes)
	}
	for _, detail := range a.GetRequest().GetDetails() {
		add(fmt.Sprintf("%.40s", detail.GetName()), detail.GetText())
		if omitted := detail.GetOmittedBytes(); omitted > 0 {
			add("not shown", fmt.Sprintf("%d more bytes of %s", omitted, detail.GetName()))
		}
	}
	return rows
}

func byParty(p *coppicev1.Party) string {
	if p == nil {
		return ""
	}
	return fmt.Sprintf(" by %s (%s)", cmp.Or(p.GetUser(), p.GetKeyName()), p.GetKeyId())
}

func approveCommand() *cobra.Command {
	var out output
	request := &coppicev1.ApproveRequest{}
	command := &cobra.Command{
		Use: "approve APPROVAL", Short: "Let a request go ahead, once", Args: arguments(1, 1),
		Long: "Let a request go ahead, once. A key that made the request or drives its session cannot.",
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Id = args[0]
			response, err := call(ctx, "approving "+args[0], c.Approvals.Approve, request)
			if err != nil {
				return err
			}
			return out.showChange(response.GetApproval())
		}),
	}
	command.Flags().BoolVar(&request.ForSession, "session", false, "also allow its like for the rest of the session; \"approvals show\" says what that is")
	command.Flags().StringVar(&request.Reason, "reason", "", "say `why`, for the audit log")
	return out.addFlags(command)
}

func denyCommand() *cobra.Command {
	var out output
	request := &coppicev1.DenyRequest{}
	command := &cobra.Command{
		Use: "deny APPROVAL", Short: "Refuse a request, or withdraw an approval", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Id = args[0]
			response, err := call(ctx, "denying "+args[0], c.Approvals.Deny, request)
			if err != nil {
				return err
			}
			return out.showChange(response.GetApproval())
		}),
	}
	command.Flags().StringVar(&request.Reason, "reason", "", "say `why`, for the agent and the audit log")
	return out.addFlags(command)
}

func approvalSettingsCommand() *cobra.Command {
	var out output
	return out.addFlags(&cobra.Command{
		Use: "settings", Short: "Show the timeout, the webhook, and why its last post failed", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			response, err := call(ctx, "reading the settings", c.Approvals.GetApprovalSettings, &coppicev1.GetApprovalSettingsRequest{})
			if err != nil {
				return err
			}
			settings := response.GetSettings()
			return out.showTable(settings, [][]string{
				{"timeout", formatSpan(settings.GetTimeout().AsDuration())}, {"webhook", settings.GetWebhook().GetUrl()}, {"problem", settings.GetWebhook().GetProblem()},
			})
		}),
	})
}

func approvalTimeoutCommand() *cobra.Command {
	return &cobra.Command{
		Use: "timeout SPAN", Short: "Set how long new requests wait for an answer", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			span, ok := parseSpan(args[0])
			if !ok || span < time.Second || span > 24*time.Hour {
				return errors.New("the timeout must be a span from 1s to 24h, such as 15m")
			}
			_, err := call(ctx, "setting the timeout", c.Approvals.SetApprovalTimeout, &coppicev1.SetApprovalTimeoutRequest{Timeout: durationpb.New(span)})
			return err
		}),
	}
}

func webhookCommand() *cobra.Command {
	var out output
	return parentCommand("webhook", "Have approvals posted to a URL", out.addFlags(&cobra.Command{
		Use: "set URL", Short: "Set the webhook, and print the new secret that its posts are signed with", Args: arguments(1, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := call(ctx, "setting the webhook", c.Approvals.SetWebhook, &coppicev1.SetWebhookRequest{Url: args[0]})
			if err != nil {
				return err
			}
			return out.showLine(response, response.GetSecret())
		}),
	}), &cobra.Command{
		Use: "rm", Short: "Stop posting", Args: arguments(0, 0),
		RunE: connected(func(ctx context.Context, c *client.Client, _ []string) error {
			_, err := call(ctx, "deleting the webhook", c.Approvals.DeleteWebhook, &coppicev1.DeleteWebhookRequest{})
			return err
		}),
	})
}
