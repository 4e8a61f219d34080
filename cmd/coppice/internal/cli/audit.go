package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func auditCommand() *cobra.Command {
	var out output
	var last uint32
	request, since, until := &coppicev1.ListAuditRecordsRequest{PageSize: 1000}, timeFlag{ago: true}, timeFlag{ago: true}
	command := &cobra.Command{
		Use: "audit [ID]", Short: "Show who did what, and what was allowed and denied, oldest first", Args: arguments(0, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			if request.StartTime, request.EndTime, request.NewestFirst = since.time, until.time, last > 0; len(args) > 0 {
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
	flags := command.Flags()
	flags.StringVar(&request.Session, "session", "", "only the session of this `ID`, as the argument does")
	flags.StringVar(&request.Project, "project", "", "only the sessions of the project of this `name`")
	flags.StringVar(&request.Key, "key", "", "only the calls of the key of this `id` or name")
	flags.StringVar(&request.User, "user", "", "only the calls of the user of this `name`")
	flags.StringVar(&request.Host, "host", "", "only records about this `host`")
	flags.StringVar(&request.Secret, "secret", "", "only records about the secret of this `name`")
	flags.StringVar(&request.ApprovalId, "approval", "", "only records about the approval of this `id`")
	flags.BoolVar(&request.Administrative, "admin", false, "only administrative records")
	flags.Var(enumFlag[coppicev1.Verdict]{&request.Verdict}, "verdict", "only what a policy answered with allow, deny or ask")
	flags.Var(enumFlag[coppicev1.AuditOutcome]{&request.Outcome}, "outcome", "only calls that succeeded, failed, were refused or begun")
	flags.Var(enumFlag[coppicev1.AuditAction]{&request.Action}, "action", "only one kind, such as request, command, write_file, tool_call or gap")
	flags.Var(&since, "since", "only the last 10m or 7d, or from a date or an RFC 3339 time")
	flags.Var(&until, "until", "only what is older than 10m or 7d, or before a date or an RFC 3339 time")
	flags.Uint32VarP(&last, "last", "n", 0, "only the newest `N`")
	command.AddCommand(auditVerifyCommand())
	return out.addFlags(command)
}

// showAuditRecord uses fixed widths, since there may be too many to measure.
func showAuditRecord(out output, r *coppicev1.AuditRecord) error {
	if out.json {
		return printJSON(plain(r.ProtoReflect()), "")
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
		say("scope=", formatScope(r.GetScope()))
	}
	say("approval=", r.GetApprovalId())
	if by := r.GetCaller(); by != nil {
		say("by ", fmt.Sprintf("%s (%s)", cmp.Or(by.GetUser(), by.GetKeyName(), word(by.GetRole())), by.GetKeyId()))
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
	return printLine(fmt.Sprintf("%s  %-20s  %-13s  %-9s  %s", cmp.Or(formatTime(r.GetTime()), "-"), cmp.Or(r.GetSessionId(), "-"),
		word(r.GetAction()), cmp.Or(word(r.GetOutcome()), word(r.GetDecision().GetVerdict()), "-"), strings.Join(about, "  ")))
}

// enumFlag is an enum's value, by the word that is shown for it.
type enumFlag[E interface {
	~int32
	protoreflect.Enum
}] struct{ value *E }

func (e enumFlag[E]) Type() string   { return "word" }
func (e enumFlag[E]) String() string { return word(*e.value) }

func (e enumFlag[E]) Set(text string) error {
	var known []string
	values := (*e.value).Descriptor().Values()
	for i := 1; i < values.Len(); i++ {
		value := E(values.Get(i).Number())
		if word(value) == strings.ToLower(text) {
			*e.value = value
			return nil
		}
		known = append(known, word(value))
	}
	return fmt.Errorf("write one of %s", strings.Join(known, ", "))
}
