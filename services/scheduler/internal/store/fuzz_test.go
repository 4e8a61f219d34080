//go:build long

package store

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/services/scheduler/internal/store/timeindex"
)

// A caller's cursor or page token is refused as such, or else is one that Redis can use.
func FuzzCursorAndPageToken(f *testing.F) {
	member := timeindex.Member(time.Unix(1, 0), "ses1")
	for _, text := range []string{"", "1700000000000-0", "999999999999999999-999999999999999999", "+", member, member + "z"} {
		f.Add(text)
	}
	s, err := Open(config.Redis{URL: testbed.Redis(f), Mode: "standalone"})
	require.NoError(f, err)
	defer s.Close()
	require.NoError(f, s.db.Redis.ZAdd(f.Context(), "index", redis.Z{Member: member}).Err())

	f.Fuzz(func(t *testing.T, text string) {
		_, err := s.Events(t.Context(), "org", "", text)
		require.Contains(t, []codes.Code{codes.OK, codes.InvalidArgument}, status.Code(err), "%v", err)
		if older, err := timeindex.Before(t.Context(), s.db, "index", text, 1); status.Code(err) != codes.InvalidArgument {
			require.NoError(t, err)
			require.Equal(t, text == "" || member < text, len(older) == 1)
		}
	})
}
