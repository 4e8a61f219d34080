package database

import (
	"context"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"
)

// EachMaster calls visit for each master, one at a time.
func (db *DB) EachMaster(ctx context.Context, visit func(context.Context, *redis.Client) error) error {
	cluster, ok := db.Redis.(*redis.ClusterClient)
	if !ok {
		return visit(ctx, db.Redis.(*redis.Client))
	}
	var mu sync.Mutex
	return cluster.ForEachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		return visit(ctx, master)
	})
}

// DurabilityWarnings describes the settings under which Redis could lose acknowledged writes.
func (db *DB) DurabilityWarnings(ctx context.Context) (warnings []string, err error) {
	err = Retry(ctx, func() error {
		return db.EachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
			info := master.InfoMap(ctx)
			if info.Err() != nil {
				return info.Err()
			}
			// Hosted servers often refuse CONFIG.
			switch syncs, err := master.ConfigGet(ctx, "appendfsync").Result(); {
			case info.Item("Persistence", "aof_enabled") != "1":
				warnings = append(warnings, "Redis keeps no log of its writes, so a restart loses sessions: set appendonly yes")
			case err != nil:
				warnings = append(warnings, "Redis does not say when it syncs its writes: make sure that appendfsync is always")
			case syncs["appendfsync"] != "always":
				warnings = append(warnings, "Redis answers before it has synced, so a power cut loses the last changes: set appendfsync always")
			}
			if db.sentinel && info.Item("Replication", "min_slaves_good_slaves") == "" {
				warnings = append(warnings, "a Redis master that is cut off goes on taking writes, and so renewing nodes' leases: set min-replicas-to-write 1")
			}
			if info.Item("Cluster", "cluster_enabled") == "1" && master.ConfigGet(ctx, "cluster-require-full-coverage").Val()["cluster-require-full-coverage"] == "yes" {
				warnings = append(warnings, "the whole Redis Cluster stops when one shard is down, which freezes every sandbox: set cluster-require-full-coverage no")
			}
			if info.Item("Memory", "maxmemory") != "0" && info.Item("Memory", "maxmemory_policy") != "noeviction" {
				warnings = append(warnings, "Redis drops keys when it is full: set maxmemory-policy noeviction")
			}
			return nil
		})
	})
	slices.Sort(warnings)
	return slices.Compact(warnings), err
}
