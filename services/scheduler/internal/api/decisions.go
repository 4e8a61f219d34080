package api

import (
	"context"

	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/telemetry"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/deed"
	"github.com/coppice/coppice/services/scheduler/internal/trail"
)

var decisions = telemetry.NewCounter("policy_decisions_total", "What policies, and the people whom they ask, have decided about calls.", "action", "verdict")

// A series that began at one would hide that first denial from rate().
func init() {
	for _, action := range []string{policy.Command, policy.File, policy.Lifecycle} {
		for _, verdict := range []string{"allow", "ask", "deny"} {
			decisions.WithLabelValues(action, verdict)
		}
	}
}

// noteDecision counts a decision about a request, and puts it in the call's audit record.
func noteDecision(ctx context.Context, req proto.Message, decision *coppicev1.Decision, approvalID string) {
	trail.Note(ctx, &coppicev1.AuditRecord{Decision: decision, ApprovalId: approvalID})
	if telemetry.Enabled() {
		decisions.WithLabelValues(deed.Action(req), telemetry.EnumLabel(decision.GetVerdict(), "VERDICT_")).Inc()
	}
}
