package server_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (s *service) trySet(secret *coppicev1.Secret, valueSize int) error {
	_, err := s.SetSecret(s.ctx, &coppicev1.SetSecretRequest{Secret: secret, Value: []byte(strings.Repeat("v", valueSize))})
	return err
}

// pad adds dummy fields to a hash, which count towards its limit.
func (s *service) pad(key string, count int) {
	fields := map[string]any{}
	for i := range count {
		fields[fmt.Sprint(i)] = ""
	}
	require.NoError(s, s.db.Redis.HSet(s.ctx, key, fields).Err())
}

func TestTheLimitsOfASecret(t *testing.T) {
	s := newDeployment(t).start()
	assert.ErrorContains(t, s.trySet(newSecret("A", nil), 7), "under 8 bytes")
	assert.NoError(t, s.trySet(newSecret("A", nil), 8))
	assert.NoError(t, s.trySet(newSecret("A", nil), 16*units.KiB))
	assert.ErrorContains(t, s.trySet(newSecret("A", nil), 16*units.KiB+1), "16 KiB")

	limited := func(uses uint32, period time.Duration) error {
		secret := newSecret("B", nil)
		secret.RateLimit = &coppicev1.RateLimit{Uses: uses, Period: durationpb.New(period)}
		return s.trySet(secret, 8)
	}
	const year = 366 * 24 * time.Hour
	assert.NoError(t, limited(1_000_000, year))
	assert.ErrorContains(t, limited(1_000_001, year), "1000000 uses")
	assert.ErrorContains(t, limited(1_000_000, year+1), "366 days")

	bound := func(size int) error {
		secret := newSecret("C", nil)
		paths := []string{"/" + strings.Repeat("p", 1000)}
		secret.Bindings[0].Paths = paths
		for proto.Size(secret) < size {
			paths[0] += "p"
		}
		require.Equal(t, size, proto.Size(secret))
		return s.trySet(secret, 8)
	}
	assert.NoError(t, bound(16*units.KiB))
	assert.ErrorContains(t, bound(16*units.KiB+1), "at most 16 KiB")
}

func TestTheLimitOfSecrets(t *testing.T) {
	s := newDeployment(t).start()
	s.pad(database.OrgKey(org, "secrets"), 99_999)
	assert.NoError(t, s.trySet(newSecret("LAST", nil), 8))
	assert.ErrorContains(t, s.trySet(newSecret("MORE", nil), 8), "at most 100000 secrets")
	assert.NoError(t, s.trySet(newSecret("LAST", nil), 9), "one can still be replaced")
}
