package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func auditCommand() *cobra.Command {
	var out output
	request, since := &coppicev1.ListAuditRecordsRequest{PageSize: 1000}, timeFlag{ago: true}
	command := &cobra.Command{
		Use: "audit [ID]", Short: "Show what was allowed and denied, and which secrets were used, oldest first", Args: arguments(0, 1),
		RunE: connected(func(ctx context.Context, c *client.Client, args []string) error {
			if request.StartTime = since.time; len(args) > 0 {
				request.Session = args[0]
			}
			for r, err := range c.ListAuditRecords(ctx, request) {
				if err != nil {
					return err
				}
				if err := showAuditRecord(out, r); err != nil {
					return err
				}
			}
			return nil
		}),
	}
	flags := command.Flags()
	flags.StringVar(&request.Session, "session", "", "only the session of this `ID`, as the argument does")
	flags.StringVar(&request.Host, "host", "", "only records about this `host`")
	flags.StringVar(&request.Secret, "secret", "", "only records about the secret of this `name`")
	flags.Var(enumFlag[coppicev1.Verdict]{&request.Verdict}, "verdict", "only allow or deny")
	flags.Var(enumFlag[coppicev1.AuditAction]{&request.Action}, "action", "only lookup, connect, request, set_secret or delete_secret")
	flags.Var(&since, "since", "only the last 10m or 7d, or from a date or an RFC 3339 time")
	return out.addFlags(command)
}

// showAuditRecord uses fixed widths, since there may be too many to measure.
func showAuditRecord(out output, r *coppicev1.AuditRecord) error {
	if out.json {
		return printJSON(plain(r.ProtoReflect()), "")
	}
	var about []string
	if target := r.GetHost(); target != "" {
		if r.GetPort() != 0 {
			target = fmt.Sprint(target, ":", r.GetPort())
		}
		about = append(about, strings.TrimSpace(r.GetMethod()+" "+target+r.GetPath()))
	}
	if len(r.GetSecrets()) > 0 {
		about = append(about, "secrets="+strings.Join(r.GetSecrets(), ","))
	}
	if r.GetScope() != nil {
		about = append(about, "scope="+formatScope(r.GetScope()))
	}
	if r.GetDecision().GetVerdict() == coppicev1.Verdict_VERDICT_DENY {
		about = append(about, r.GetDecision().GetRule()+": "+r.GetDecision().GetReason())
	}
	return printLine(fmt.Sprintf("%s  %-20s  %-13s  %-5s  %s", formatTime(r.GetTime()), cmp.Or(r.GetSessionId(), "-"),
		word(r.GetAction()), cmp.Or(word(r.GetDecision().GetVerdict()), "-"), strings.Join(about, "  ")))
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
