package store

import (
	"context"
	"regexp"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
)

// keptAfterErasure matches the keys that stay when their organisation is erased:
//   - its record and its encryption record, which say that it is deleted;
//   - its audit log, and the usage for its last bill;
//   - the lists of what nodes and storage have yet to remove, which empty by themselves;
//   - the markers that make a repeated request safe, and a lock, all of which expire.
var keptAfterErasure = regexp.MustCompile(`^coppice:\{[^}]+\}:(organisation|encryption|audit-.+|usage.*|meter:.+|garbage:.*|nodes:garbage|unfiled|receipt:.+|txn:.+|encryption-lease)$`)

const keysPerScan = 1000

// EraseRecords deletes what every service keeps in Redis for a deleted organisation. It deletes
// all but a list of exceptions, so that a kind of record that is added later is not left behind.
func (s *Store) EraseRecords(ctx context.Context, org string) error {
	return database.Retry(ctx, func() error {
		return s.db.EachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
			scan := master.Scan(ctx, 0, database.OrgKey(org, "*"), keysPerScan).Iterator()
			for key := range scan.Vals(ctx) {
				if keptAfterErasure.MatchString(key) {
					continue
				}
				if err := s.db.Redis.Unlink(ctx, key).Err(); err != nil {
					return err
				}
			}
			return scan.Err()
		})
	})
}
