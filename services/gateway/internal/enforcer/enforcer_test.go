package enforcer

import (
	"testing"

	"github.com/stretchr/testify/assert"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestAnApprovalDoesNotOutlastTheRuleThatAsked(t *testing.T) {
	asks := func(rule string, ceiling bool) *coppicev1.Decision {
		return &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ASK, Rule: rule, Ceiling: ceiling}
	}
	request, was := &Flow{Query: Query{Action: Request}}, asks("writes", false)
	assert.Nil(t, reasonToStop(request, was, asks("writes", false)))
	assert.Nil(t, reasonToStop(request, was, &coppicev1.Decision{Verdict: coppicev1.Verdict_VERDICT_ALLOW}))
	assert.Equal(t, policyChanged(), reasonToStop(request, was, asks("writes", true)))
	assert.Equal(t, policyChanged(), reasonToStop(request, was, asks("uploads", false)))
}
