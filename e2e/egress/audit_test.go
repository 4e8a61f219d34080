package egress

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type auditRecord struct {
	Action, Path string
	Decision     struct{ Verdict, Rule string }
}

// audit reads the JSON lines of `coppice audit`.
func (r *rig) audit(filters ...string) (records []auditRecord) {
	r.t.Helper()
	for line := range strings.Lines(r.coppice(append([]string{"audit", "--json"}, filters...)...)) {
		var record auditRecord
		require.NoError(r.t, json.Unmarshal([]byte(line), &record))
		records = append(records, record)
	}
	return records
}

func TestAuditFilters(t *testing.T) {
	r := shared(t)
	open, closed, bound := r.site(greeter), r.host(), r.site(greeter)
	r.setSecret(bound.secretName(), valueThatNeedsEscaping(), "--host", bound.name)
	s, other := r.create("--allow", open.name, "--secret", bound.secretName()), r.create("--allow", open.name)
	other.requireReaches(open.url("/other"))
	s.requireReaches(open.url("/open"), `-H "Authorization: $`+bound.secretName()+`" `+bound.url("/bound"))
	s.requireDenied(closed.url("/closed"), "default", "is not among")
	r.eventually(func(c *assert.CollectT) {
		records, err := r.Coppice(r.ctx, "audit", s.id)
		require.NoError(c, err)
		assert.Contains(c, records, "/closed")
	})

	// paths returns the paths of the records that match the filters.
	paths := func(filters ...string) (found []string) {
		for _, record := range r.audit(append(filters, "--action", "request")...) {
			found = append(found, record.Path)
		}
		return found
	}
	assert.Equal(t, []string{"/open", "/bound", "/closed"}, paths("--session", s.id, "--since", "1h"))
	assert.Equal(t, []string{"/other", "/open"}, paths("--host", open.name))
	assert.Equal(t, []string{"/bound"}, paths("--secret", bound.secretName()))
	assert.Equal(t, []string{"/closed"}, paths(s.id, "--verdict", "deny"))
	assert.Empty(t, paths(s.id, "--since", "2999-01-01"))

	var actions []string
	for _, record := range r.audit("--host", closed.name) {
		actions = append(actions, record.Action+" "+record.Decision.Verdict+" "+record.Decision.Rule)
	}
	assert.Subset(t, actions, []string{"lookup deny default", "connect deny default", "request deny default"})
}
