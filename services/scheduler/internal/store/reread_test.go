package store

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/testbed"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestARereadDecodesOnlyWhatHasChanged(t *testing.T) {
	const org = "acme"
	s, err := Open(config.Redis{URL: testbed.Redis(t)})
	require.NoError(t, err)
	require.NoError(t, s.EnsureOrganisation(t.Context(), org))
	list, written := []string{"deleted", "kept", "changed", "new"}, map[string]*Session{}
	txn := s.Begin(org)
	for _, id := range list {
		written[id] = NewSession(&recordv1.Session{Session: &coppicev1.Session{Id: id, Organisation: org}})
		txn.PutSession(written[id])
	}
	require.NoError(t, txn.Commit(t.Context()))
	known, err := s.Sessions(t.Context(), org, list[:3])
	require.NoError(t, err)

	txn = s.Begin(org)
	txn.DeleteSession(written["deleted"])
	written["changed"].Generation = 7
	txn.PutSession(written["changed"])
	require.NoError(t, txn.Commit(t.Context()))

	found, err := s.Reread(t.Context(), org, list, known)
	require.NoError(t, err)
	assert.NotContains(t, found, "deleted")
	assert.Same(t, known["kept"], found["kept"])
	assert.EqualValues(t, 7, found["changed"].GetGeneration())
	assert.Contains(t, found, "new")
}
