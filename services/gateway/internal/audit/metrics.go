package audit

import (
	"github.com/coppice/coppice/internal/telemetry"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var decisions = telemetry.NewCounter("egress_decisions_total", "What the gateway has decided about guests' traffic.", "action", "verdict")

// Create the series at zero. If one first appeared at 1, rate() would miss that first denial.
func init() {
	for _, action := range []string{"lookup", "connect", "request", "tool_call"} {
		for _, verdict := range []string{"allow", "ask", "deny"} {
			decisions.WithLabelValues(action, verdict)
		}
	}
}

func count(record *coppicev1.AuditRecord) {
	if decision := record.GetDecision(); decision != nil && telemetry.Enabled() {
		decisions.WithLabelValues(telemetry.EnumLabel(record.GetAction(), "AUDIT_ACTION_"), telemetry.EnumLabel(decision.GetVerdict(), "VERDICT_")).Inc()
	}
}
