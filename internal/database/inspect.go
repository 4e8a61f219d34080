package database

import (
	"context"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"
)

// EachMaster visits, one at a time, every server that takes writes.
func (db *DB) EachMaster(ctx context.Context, visit func(context.Context, *redis.Client) error) error {
	cluster, ok := db.Redis.(*redis.ClusterClient)
	if !ok {
		return visit(ctx, db.Redis.(*redis.Client))
	}
	var turn sync.Mutex
	return cluster.ForEachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
		turn.Lock()
		defer turn.Unlock()
		return visit(ctx, master)
	})
}

// Risks says how Redis is set to lose what it has acknowledged.
func (db *DB) Risks(ctx context.Context) (risks []string, err error) {
	err = Try(ctx, func() error {
		return db.EachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
			info := master.InfoMap(ctx)
			if info.Err() != nil {
				return info.Err()
			}
			// Hosted servers often refuse CONFIG.
			switch syncs, err := master.ConfigGet(ctx, "appendfsync").Result(); {
			case info.Item("Persistence", "aof_enabled") != "1":
				risks = append(risks, "Redis keeps no log of its writes, so a restart loses sessions: set appendonly yes")
			case err != nil:
				risks = append(risks, "Redis does not say when it syncs its writes: make sure that appendfsync is always")
			case syncs["appendfsync"] != "always":
				risks = append(risks, "Redis answers before it has synced, so a power cut loses the last changes: set appendfsync always")
			}
			if db.sentinel && info.Item("Replication", "min_slaves_good_slaves") == "" {
				risks = append(risks, "a Redis master that is cut off goes on taking writes, and so renewing nodes' leases: set min-replicas-to-write 1")
			}
			if info.Item("Cluster", "cluster_enabled") == "1" && master.ConfigGet(ctx, "cluster-require-full-coverage").Val()["cluster-require-full-coverage"] == "yes" {
				risks = append(risks, "the whole Redis Cluster stops when one shard is down, which freezes every sandbox: set cluster-require-full-coverage no")
			}
			if info.Item("Memory", "maxmemory") != "0" && info.Item("Memory", "maxmemory_policy") != "noeviction" {
				risks = append(risks, "Redis drops keys when it is full: set maxmemory-policy noeviction")
			}
			return nil
		})
	})
	slices.Sort(risks)
	return slices.Compact(risks), err
}
