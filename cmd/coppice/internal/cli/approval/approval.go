// Package approval holds the commands for requests that wait for a person.
package approval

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

// Command returns `approvals`.
func Command() *cobra.Command {
	return command.Parent("approvals", "Answer the requests that a policy holds for a person",
		lsCommand(), showCommand(), approveCommand(), denyCommand(), watchCommand(),
		settingsCommand(), timeoutCommand(), webhookCommand())
}

func lsCommand() *cobra.Command {
	var out output.Format
	var all bool
	cmd := &cobra.Command{
		Use: "ls [ID]", Short: "List the pending approvals of one session or of all, newest first", Args: command.Args(0, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			request := &coppicev1.ListApprovalsRequest{Session: strings.Join(args, "")}
			if !all {
				request.State = coppicev1.ApprovalState_APPROVAL_STATE_PENDING
			}
			return output.ShowAll(out, c.ListApprovals(ctx, request), []string{"ID", "STATE", "SESSION", "ASKED", "REQUEST"}, approvalRow)
		}),
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, "also those that were answered or have expired")
	return out.AddListFlags(cmd)
}

func approvalRow(a *coppicev1.Approval) []string {
	return []string{a.GetId(), output.Word(a.GetState()), cmp.Or(a.GetSessionName(), a.GetSessionId()), output.Time(a.GetCreateTime()), output.Truncate(a.GetRequest().GetSummary())}
}

func watchCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "watch [ID]", Short: "Print a line for each approval that is pending, and again when it is answered", Args: command.Args(0, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			for a, err := range c.WatchApprovals(ctx, strings.Join(args, "")) {
				if err == nil && out.JSON {
					err = output.PrintJSONLine(a)
				} else if err == nil {
					err = output.PrintTable([][]string{approvalRow(a)})
				}
				if err != nil {
					return err
				}
			}
			return nil
		}),
	})
}

func showCommand() *cobra.Command {
	var out output.Format
	return out.AddFlags(&cobra.Command{
		Use: "show APPROVAL", Short: "Show the request that an approval is about", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			response, err := command.Call(ctx, "reading "+args[0], c.Approvals.GetApproval, &coppicev1.GetApprovalRequest{Id: args[0]})
			if err != nil {
				return err
			}
			return out.ShowTable(response.GetApproval(), approvalRows(response.GetApproval()))
		}),
	})
}

func approvalRows(a *coppicev1.Approval) (rows [][]string) {
	// Every line of a value is indented, so that an agent's text cannot imitate a row.
	add := func(name, text string) {
		for line := range strings.Lines(text) {
			rows, name = append(rows, []string{name, cmp.Or(strings.TrimSuffix(line, "\n"), " ")}), " "
		}
	}
	add("id", a.GetId())
	add("state", output.Word(a.GetState()))
	add("session", strings.TrimSpace(a.GetSessionId()+" "+a.GetSessionName()))
	add("summary", a.GetRequest().GetSummary())
	add("rule", strings.TrimSuffix(a.GetDecision().GetRule()+": "+a.GetDecision().GetReason(), ": "))
	add("asked", output.Time(a.GetCreateTime())+byParty(a.GetRequester()))
	if a.GetState() == coppicev1.ApprovalState_APPROVAL_STATE_PENDING {
		add("expires", output.Time(a.GetExpireTime()))
	}
	add("answered", output.Time(a.GetDecideTime())+byParty(a.GetDecider()))
	add("reason", a.GetReason())
	add("used", output.Time(a.GetUseTime()))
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
	var out output.Format
	request := &coppicev1.ApproveRequest{}
	cmd := &cobra.Command{
		Use: "approve APPROVAL", Short: "Let a request go ahead, once", Args: command.Args(1, 1),
		Long: "Let a request go ahead, once. A key that made the request or drives its session cannot.",
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Id = args[0]
			response, err := command.Call(ctx, "approving "+args[0], c.Approvals.Approve, request)
			if err != nil {
				return err
			}
			return out.ShowChange(response.GetApproval())
		}),
	}
	cmd.Flags().BoolVar(&request.ForSession, "session", false, "also allow its like for the rest of the session; \"approvals show\" says what that is")
	cmd.Flags().StringVar(&request.Reason, "reason", "", "say `why`, for the audit log")
	return out.AddFlags(cmd)
}

func denyCommand() *cobra.Command {
	var out output.Format
	request := &coppicev1.DenyRequest{}
	cmd := &cobra.Command{
		Use: "deny APPROVAL", Short: "Refuse a request, or withdraw an approval", Args: command.Args(1, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			request.Id = args[0]
			response, err := command.Call(ctx, "denying "+args[0], c.Approvals.Deny, request)
			if err != nil {
				return err
			}
			return out.ShowChange(response.GetApproval())
		}),
	}
	cmd.Flags().StringVar(&request.Reason, "reason", "", "say `why`, for the agent and the audit log")
	return out.AddFlags(cmd)
}
