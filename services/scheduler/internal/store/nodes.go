package store

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

var (
	nodesKey    = database.GlobalKey("nodes")
	drainingKey = database.GlobalKey("draining")
)

// Nodes reads every node's last report.
func (s *Store) Nodes(ctx context.Context) ([]*nodev1.NodeStatus, error) {
	values, err := database.Get(ctx, func() ([]string, error) { return s.db.Redis.HVals(ctx, nodesKey).Result() })
	var nodes []*nodev1.NodeStatus
	for _, value := range values {
		r := &recordv1.Node{}
		if err := record.Unmarshal([]byte(value), r); err != nil {
			return nil, err
		}
		nodes = append(nodes, r.GetStatus())
	}
	return nodes, err
}

// DeleteNode forgets a node's report, and that it was draining.
func (s *Store) DeleteNode(ctx context.Context, node string) error {
	if err := database.Try(ctx, func() error { return s.db.Redis.HDel(ctx, nodesKey, node).Err() }); err != nil {
		return err
	}
	return s.SetDraining(ctx, node, false)
}

// Draining lists the nodes that the operator keeps new sandboxes off.
func (s *Store) Draining(ctx context.Context) ([]string, error) {
	return s.db.Members(ctx, drainingKey)
}

// SetDraining adds a node to those, or takes it off.
func (s *Store) SetDraining(ctx context.Context, node string, draining bool) error {
	change := s.db.Redis.SRem
	if draining {
		change = s.db.Redis.SAdd
	}
	return database.Try(ctx, func() error { return change(ctx, drainingKey, node).Err() })
}

// PutNodeLease notes, among an organisation's own keys, that a node may run its sandboxes
// for so long. It stands in for PutNode while the shard with the nodes' reports is unreachable.
func (s *Store) PutNodeLease(ctx context.Context, org, node string, length time.Duration) error {
	return database.Try(ctx, func() error { return s.db.Redis.Set(ctx, database.OrgKey(org, "node-lease", node), "", length).Err() })
}

// HasNodeLease reports whether what PutNodeLease wrote still holds.
func (s *Store) HasNodeLease(ctx context.Context, org, node string) (bool, error) {
	count, err := database.Get(ctx, func() (int64, error) {
		return s.db.Redis.Exists(ctx, database.OrgKey(org, "node-lease", node)).Result()
	})
	return count > 0, err
}

// HasHosted reports whether a node was ever given a session of an organisation's.
func (s *Store) HasHosted(ctx context.Context, org, node string) (bool, error) {
	return database.Get(ctx, func() (bool, error) { return s.db.Redis.SIsMember(ctx, database.OrgKey(org, "hosts"), node).Result() })
}

// LendKey lets a node have an organisation's key while do runs, and for at most
// that long if this scheduler dies.
func (s *Store) LendKey(ctx context.Context, org, node string, atMost time.Duration, do func() error) error {
	loan, txn := rand.Text(), s.Begin(org)
	loans := txn.db.Key("key-loans", node)
	txn.db.Do("SADD", loans, loan)
	txn.db.Do("EXPIRE", loans, int(atMost.Seconds()))
	if err := txn.Commit(ctx); err != nil {
		return err
	}
	defer func() { s.db.Redis.SRem(context.WithoutCancel(ctx), loans, loan) }()
	return do()
}

// NeedsKey reports whether a node runs a session of an organisation's, or was lent its key.
func (s *Store) NeedsKey(ctx context.Context, org, node string) (bool, error) {
	count, err := database.Get(ctx, func() (int64, error) {
		return s.db.Redis.Exists(ctx, database.OrgKey(org, "placed", node), database.OrgKey(org, "key-loans", node)).Result()
	})
	return count > 0, err
}
