package store

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/database"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestErasureKeepsOnlyWhatMustOutliveAnOrganisation(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	const neighbour = org + "-2"
	for _, name := range []string{org, neighbour} {
		require.NoError(t, f.EnsureOrganisation(ctx, name))
		require.NoError(t, f.AddKey(ctx, &recordv1.Key{Key: &coppicev1.Key{Id: "key of " + name, Organisation: name}}))
		txn := f.Begin(name)
		txn.PutPolicy(&coppicev1.Policy{Name: "strict"})
		txn.PutUser(&coppicev1.User{Name: "ann"})
		txn.AddGarbage("a", newSession().SnapshotRef(""))
		require.NoError(t, txn.Commit(ctx))
		for _, key := range []string{"audit-log", "usage:1:total", "some-future-record"} {
			require.NoError(t, f.db.Redis.Set(ctx, database.OrgKey(name, key), "", 0).Err())
		}
	}
	before := f.keys(neighbour)

	require.NoError(t, f.RemoveKeys(ctx, org))
	require.NoError(t, f.EraseRecords(ctx, org))
	assert.ElementsMatch(t, []string{"organisation", "audit-log", "usage:1:total", "garbage:a", "nodes:garbage"}, f.keys(org))
	assert.Nil(t, must(f.Key(ctx, "key of "+org)))
	assert.ElementsMatch(t, before, f.keys(neighbour))
	assert.Len(t, must(f.Keys(ctx, neighbour)), 1)
}
