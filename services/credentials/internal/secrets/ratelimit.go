package secrets

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

//go:embed ratelimit.lua
var useSource string

var useScript = redis.NewScript(useSource)

// Use counts one use of a secret against its rate limit. A new value keeps the count.
func (s *Store) Use(ctx context.Context, org, name string, scope *coppicev1.Scope) error {
	e, err := s.read(ctx, org, address(name, scope))
	if err != nil {
		return err
	}
	if e.stored == "" {
		return status.Errorf(codes.NotFound, "the secret %.80s was revoked", name)
	}
	limit := e.GetSecret().GetRateLimit()
	if limit == nil {
		return nil
	}
	key, period := database.OrgKey(org, usesKey, fmt.Sprintf("%x", sha256.Sum256([]byte(e.address)))), limit.GetPeriod().AsDuration()
	wait, err := database.Get(ctx, func() (int64, error) {
		return useScript.Run(ctx, s.db.Redis, []string{key}, limit.GetUses(), period.Milliseconds()).Int64()
	})
	if wait > 0 {
		return status.Errorf(codes.ResourceExhausted, "the secret %s may be used %d times in %v: try again in %v",
			name, limit.GetUses(), period, time.Duration(wait)*time.Millisecond)
	}
	return err
}
