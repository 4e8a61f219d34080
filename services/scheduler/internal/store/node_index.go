package store

import (
	"context"
	"log/slog"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/workqueue"
)

// An organisation has these sets for each node, at "LIST:NODE". The set "nodes:LIST" names the
// nodes whose set is not empty, and changes in the same transaction.
const (
	placedList   = "placed"
	strandedList = "stranded"
	garbageList  = "garbage"
)

// indexRetryDelay is the wait between attempts to build the index while a shard is unreachable.
const indexRetryDelay = 5 * time.Second

var nodeListKey = regexp.MustCompile(`^coppice:\{([^}]+)\}:(placed|stranded|garbage):(.*)$`)

func nodesWith(org, list string) string { return database.OrgKey(org, "nodes", list) }

// moveBetweenNodes moves a session from one node's set to another's. Either node may be empty.
func (t *Txn) moveBetweenNodes(list, sessionID, from, to string) {
	if from != to && from != "" {
		t.db.Do("SREM", t.db.Key(list, from), sessionID)
		t.unlistNodeIfEmpty(list, from)
	}
	if from != to && to != "" {
		t.db.Do("SADD", t.db.Key(list, to), sessionID)
		t.listNode(list, to)
		// The node's next report may come before the watcher has read the change.
		t.db.AfterCommit(func() { t.store.Queues.Sandboxes.add(t.org, to) })
	}
}

func (t *Txn) listNode(list, node string) { t.db.Do("SADD", nodesWith(t.org, list), node) }

func (t *Txn) unlistNodeIfEmpty(list, node string) {
	t.db.DoUnlessExists(t.db.Key(list, node), "SREM", nodesWith(t.org, list), node)
}

// IndexNodes adds the entries that "nodes:LIST" lacks because a release without those sets
// wrote the data. It writes nothing else, and is safe to run at any time.
func (s *Store) IndexNodes(ctx context.Context) error {
	defer s.watcher.Rescan() // That release published no notices either.
	return s.indexNodes(ctx)
}

func (s *Store) indexNodes(ctx context.Context) error {
	return database.Retry(ctx, func() error {
		return s.db.EachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
			scan := master.ScanType(ctx, 0, database.OrgKey("*", "*:*"), keysPerScan, "set").Iterator()
			for key := range scan.Vals(ctx) {
				if match := nodeListKey.FindStringSubmatch(key); match != nil {
					if err := s.indexNode(ctx, match[1], match[2], match[3]); err != nil {
						return err
					}
				}
			}
			return scan.Err()
		})
	})
}

func (s *Store) indexNode(ctx context.Context, org, list, node string) error {
	if listed, err := s.db.Redis.SIsMember(ctx, nodesWith(org, list), node).Result(); listed || err != nil {
		return err
	}
	txn := s.Begin(org)
	txn.listNode(list, node)
	txn.unlistNodeIfEmpty(list, node) // It may have been emptied since the scan saw it.
	return txn.Commit(ctx)
}

func (s *Store) indexNodesUntilDone(ctx context.Context) {
	for err := s.indexNodes(ctx); err != nil && ctx.Err() == nil; err = s.indexNodes(ctx) {
		slog.Warn("could not index the sessions by node", "error", err)
		_ = rpc.Sleep(ctx, indexRetryDelay)
	}
}

// NodeIndex caches which organisations have something on each node.
type NodeIndex struct {
	mu     sync.Mutex
	byNode map[string]map[string]bool
	// byOrg has the same pairs, each with the time at which it was last known to be true.
	byOrg map[string]map[string]time.Time
}

func newNodeIndex(w *workqueue.Watcher, lists ...string) *NodeIndex {
	index := &NodeIndex{byNode: map[string]map[string]bool{}, byOrg: map[string]map[string]time.Time{}}
	w.AddReader(func(ctx context.Context, pipe redis.Pipeliner, org string) func() {
		keys := make([]string, len(lists))
		for i, list := range lists {
			keys[i] = nodesWith(org, list)
		}
		readTime, nodes := time.Now(), pipe.SUnion(ctx, keys...)
		return func() {
			index.add(org, nodes.Val()...)
			index.removeOlder(org, readTime)
		}
	})
	return index
}

// Organisations returns those that have something on any of the nodes.
func (x *NodeIndex) Organisations(nodes ...string) []string {
	x.mu.Lock()
	defer x.mu.Unlock()
	orgs := map[string]bool{}
	for _, node := range nodes {
		maps.Copy(orgs, x.byNode[node])
	}
	return slices.Sorted(maps.Keys(orgs))
}

func (x *NodeIndex) add(org string, nodes ...string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, node := range nodes {
		if x.byNode[node] == nil {
			x.byNode[node] = map[string]bool{}
		}
		if x.byOrg[org] == nil {
			x.byOrg[org] = map[string]time.Time{}
		}
		x.byNode[node][org], x.byOrg[org][node] = true, time.Now()
	}
}

// removeOlder removes the nodes that a read did not find, except any that were added since it began.
func (x *NodeIndex) removeOlder(org string, readTime time.Time) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for node, added := range x.byOrg[org] {
		if added.Before(readTime) {
			delete(x.byOrg[org], node)
			delete(x.byNode[node], org)
		}
	}
}
