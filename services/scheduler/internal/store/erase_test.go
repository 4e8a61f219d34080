package store

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/database"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/store/policystore"
)

func TestErasureKeepsOnlyWhatMustOutliveAnOrganisation(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	const neighbour = org + "-2"
	for _, name := range []string{org, neighbour} {
		require.NoError(t, f.EnsureOrganisation(ctx, name))
		require.NoError(t, f.Keys.Add(ctx, &recordv1.Key{Key: &coppicev1.Key{Id: "key of " + name, Organisation: name}}))
		txn := f.Begin(name)
		policystore.Put(txn.Database(), &coppicev1.Policy{Name: "strict"})
		txn.PutUser(&coppicev1.User{Name: "ann"})
		txn.AddGarbage("a", newSession().SnapshotRef(""))
		require.NoError(t, txn.Commit(ctx))
		for _, key := range []string{"audit-log", "usage:1:total", "some-future-record"} {
			require.NoError(t, f.db.Redis.Set(ctx, database.OrgKey(name, key), "", 0).Err())
		}
	}
	before := f.keys(neighbour)

	require.NoError(t, f.Keys.RemoveAll(ctx, org))
	require.NoError(t, f.EraseRecords(ctx, org))
	assert.ElementsMatch(t, []string{"organisation", "audit-log", "usage:1:total", "garbage:a", "nodes:garbage"}, f.keys(org))
	assert.Nil(t, must(f.Keys.Get(ctx, "key of "+org)))
	assert.ElementsMatch(t, before, f.keys(neighbour))
	assert.Len(t, must(f.Keys.List(ctx, neighbour)), 1)
}
