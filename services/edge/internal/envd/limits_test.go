package envd

import (
	"fmt"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	envdv1 "github.com/coppice/coppice/proto/coppice/envd/v1"
)

func TestTheLimitsOfListingsAndChanges(t *testing.T) {
	mebibyte := &envdv1.Change{Name: strings.Repeat("x", units.MiB-4)}
	require.Equal(t, units.MiB, proto.Size(mebibyte))
	for _, c := range []struct {
		limit       limit
		entry       *envdv1.Change
		parts, most int
	}{
		{listing, &envdv1.Change{}, 0, 100_000},
		{listing, mebibyte, 0, 32},
		{listing, &envdv1.Change{}, units.MiB / partBytes, 32},
		{unpolled, &envdv1.Change{}, 0, 10_000},
		{unpolled, mebibyte, 0, 4},
	} {
		held := tally{limit: c.limit}
		for range c.most {
			require.True(t, held.add(c.entry, c.parts))
		}
		assert.False(t, held.add(c.entry, c.parts))
	}
}

func TestTheLimitOfPolledWatches(t *testing.T) {
	all := watchers{byID: map[string]*watcher{}}
	admit := func(session string) error {
		return all.admit(fmt.Sprint(len(all.byID)), &watcher{session: session, stop: func() {}})
	}
	for range 256 {
		require.NoError(t, admit("busy"))
	}
	assert.ErrorContains(t, admit("busy"), "256 watches")
	assert.NoError(t, admit("other"))
}
