package admission

import (
	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/telemetry"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var decisions = telemetry.NewCounter("policy_decisions_total", "Decisions about calls, by policies and by approvers.", "action", "verdict")

// Every series starts at zero, or rate() would miss its first increment.
func init() {
	for _, action := range []string{policy.Command, policy.File, policy.Lifecycle} {
		for _, verdict := range []string{"allow", "ask", "deny"} {
			decisions.WithLabelValues(action, verdict)
		}
	}
}

func countDecision(action string, decision *coppicev1.Decision) {
	if telemetry.Enabled() {
		decisions.WithLabelValues(action, telemetry.EnumLabel(decision.GetVerdict(), "VERDICT_")).Inc()
	}
}
