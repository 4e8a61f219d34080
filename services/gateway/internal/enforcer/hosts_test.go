package enforcer

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/coppice/coppice/internal/policy"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestARuleForOtherPortsDoesNotCoverListedPorts(t *testing.T) {
	h := newHostRules([]*coppicev1.HostRule{{Host: "a.test", Methods: []string{"GET"}}, {Host: "a.test", OtherPorts: true, Opaque: true}}, nil)
	allows := func(q Query) bool {
		input := q.input()
		input["rules"] = h.input(q.Host, q.Port)
		return policy.Allows(policy.Builtin().Decide(t.Context(), input))
	}
	assert.True(t, h.opaque("a.test", 5432))
	assert.True(t, allows(Query{Action: Connect, Host: "a.test", Port: 5432, Opaque: true}))
	assert.False(t, h.opaque("a.test", 443))
	assert.False(t, allows(Query{Action: Connect, Host: "a.test", Port: 443, Opaque: true}))
	assert.False(t, allows(Query{Action: Connect, Host: "b.test", Port: 5432, Opaque: true}))
}
