// Package audit holds the commands that read and verify the audit log.
package audit

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/cliflag"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Command returns `audit`.
func Command() *cobra.Command {
	var out output.Format
	var last uint32
	request, since, until := &coppicev1.ListAuditRecordsRequest{PageSize: 1000}, cliflag.Time{Ago: true}, cliflag.Time{Ago: true}
	cmd := &cobra.Command{
		Use: "audit [ID]", Short: "Show who did what, and what was allowed and denied, oldest first", Args: command.Args(0, 1),
		RunE: command.Connected(func(ctx context.Context, c *client.Client, args []string) error {
			if request.StartTime, request.EndTime, request.NewestFirst = since.Value, until.Value, last > 0; len(args) > 0 {
				request.Session = args[0]
			}
			var newest []*coppicev1.AuditRecord
			for r, err := range c.ListAuditRecords(ctx, request) {
				if err == nil && last == 0 {
					err = showAuditRecord(out, r)
				} else if newest = append(newest, r); err == nil && len(newest) == int(last) {
					break
				}
				if err != nil {
					return err
				}
			}
			for _, r := range slices.Backward(newest) {
				if err := showAuditRecord(out, r); err != nil {
					return err
				}
			}
			return nil
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&request.Session, "session", "", "only the session of this `ID`, as the argument does")
	flags.StringVar(&request.Project, "project", "", "only the sessions of the project of this `name`")
	flags.StringVar(&request.Key, "key", "", "only the calls of the key of this `id` or name")
	flags.StringVar(&request.User, "user", "", "only the calls of the user of this `name`")
	flags.StringVar(&request.Host, "host", "", "only records about this `host`")
	flags.StringVar(&request.Secret, "secret", "", "only records about the secret of this `name`")
	flags.StringVar(&request.ApprovalId, "approval", "", "only records about the approval of this `id`")
	flags.BoolVar(&request.Administrative, "admin", false, "only administrative records")
	flags.Var(cliflag.Enum(&request.Verdict), "verdict", "only what a policy answered with allow, deny or ask")
	flags.Var(cliflag.Enum(&request.Outcome), "outcome", "only calls that succeeded, failed, were refused or begun")
	flags.Var(cliflag.Enum(&request.Action), "action", "only one kind, such as request, command, write_file, tool_call or gap")
	flags.Var(&since, "since", "only the last 10m or 7d, or from a date or an RFC 3339 time")
	flags.Var(&until, "until", "only what is older than 10m or 7d, or before a date or an RFC 3339 time")
	flags.Uint32VarP(&last, "last", "n", 0, "only the newest `N`")
	cmd.AddCommand(verifyCommand())
	return out.AddFlags(cmd)
}

// showAuditRecord uses fixed column widths, because there may be too many records to measure
// first.
func showAuditRecord(out output.Format, r *coppicev1.AuditRecord) error {
	if out.JSON {
		return output.PrintJSONLine(r)
	}
	var about []string
	say := func(label, text string) {
		if text != "" {
			about = append(about, label+text)
		}
	}
	if target := r.GetHost(); target != "" {
		if r.GetPort() != 0 {
			target = fmt.Sprint(target, ":", r.GetPort())
		}
		say("", strings.TrimSpace(r.GetMethod()+" "+target+r.GetPath()))
	}
	_, call, _ := strings.Cut(r.GetApiMethod(), "/")
	say("", strings.TrimSpace(call+" "+r.GetTarget()))
	say("tool=", r.GetTool())
	say("secrets=", strings.Join(r.GetSecrets(), ","))
	if r.GetScope() != nil {
		say("scope=", output.Scope(r.GetScope()))
	}
	say("approval=", r.GetApprovalId())
	if by := r.GetCaller(); by != nil {
		say("by ", fmt.Sprintf("%s (%s)", cmp.Or(by.GetUser(), by.GetKeyName(), output.Word(by.GetRole())), by.GetKeyId()))
	}
	if r.GetReason() != "" {
		say("reason=", strconv.Quote(r.GetReason()))
	}
	if r.GetLostRecords() > 0 {
		say("lost=", fmt.Sprint(r.GetLostRecords()))
	}
	if d := r.GetDecision(); d != nil && d.GetVerdict() != coppicev1.Verdict_VERDICT_ALLOW {
		say("", d.GetRule()+": "+d.GetReason())
	} else {
		say("", r.GetError())
	}
	return output.PrintLine(fmt.Sprintf("%s  %-20s  %-13s  %-9s  %s", cmp.Or(output.Time(r.GetTime()), "-"), cmp.Or(r.GetSessionId(), "-"),
		output.Word(r.GetAction()), cmp.Or(output.Word(r.GetOutcome()), output.Word(r.GetDecision().GetVerdict()), "-"), strings.Join(about, "  ")))
}
