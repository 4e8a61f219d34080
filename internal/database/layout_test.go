package database

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/testbed"
)

func TestANewerLayoutIsRefused(t *testing.T) {
	db, err := Open(testbed.StartRedis(t).Settings())
	require.NoError(t, err)
	defer db.Close()
	require.NoError(t, db.CheckLayout(t.Context()))
	require.NoError(t, db.Redis.Incr(t.Context(), "coppice:layout").Err())
	require.ErrorContains(t, db.CheckLayout(t.Context()), `has layout "3", and this Coppice reads 2`)
}
