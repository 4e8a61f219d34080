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

func TestListingAndChangeLimits(t *testing.T) {
	mebibyte := &envdv1.Change{Name: strings.Repeat("x", units.MiB-4)}
	require.Equal(t, units.MiB, proto.Size(mebibyte))
	for _, c := range []struct {
		limit          limit
		entry          *envdv1.Change
		parts, allowed int
	}{
		{listingLimit, &envdv1.Change{}, 0, 100_000},
		{listingLimit, mebibyte, 0, 32},
		{listingLimit, &envdv1.Change{}, units.MiB / partBytes, 32},
		{unpolledLimit, &envdv1.Change{}, 0, 10_000},
		{unpolledLimit, mebibyte, 0, 4},
	} {
		total := counter{limit: c.limit}
		for range c.allowed {
			require.True(t, total.add(c.entry, c.parts))
		}
		assert.False(t, total.add(c.entry, c.parts))
	}
}

func TestPolledWatchLimit(t *testing.T) {
	all := watchers{byID: map[string]*watcher{}}
	register := func(session string) error {
		return all.register(fmt.Sprint(len(all.byID)), &watcher{session: session, stop: func() {}})
	}
	for range 256 {
		require.NoError(t, register("busy"))
	}
	assert.ErrorContains(t, register("busy"), "256 watches")
	assert.NoError(t, register("other"))
}
