// Package nodestore keeps the fleet's records in Redis: each node's last report, its enrolment and
// its draining mark, and the tokens with which nodes join.
package nodestore

import (
	"context"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

// Store reads and writes these records. It is safe for concurrent use.
type Store struct {
	db      *database.DB
	reports reportBatcher
}

// New returns a store on a database.
func New(db *database.DB) *Store { return &Store{db: db} }

var (
	nodesKey    = database.GlobalKey("nodes")
	drainingKey = database.GlobalKey("draining")
)

// Reports reads every node's last report.
func (s *Store) Reports(ctx context.Context) ([]*nodev1.NodeStatus, error) {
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

// Delete removes a node's report and its draining mark.
func (s *Store) Delete(ctx context.Context, node string) error {
	if err := database.Retry(ctx, func() error { return s.db.Redis.HDel(ctx, nodesKey, node).Err() }); err != nil {
		return err
	}
	return s.SetDraining(ctx, node, false)
}

// Draining lists the nodes that take no new sandboxes, at the operator's request.
func (s *Store) Draining(ctx context.Context) ([]string, error) {
	return s.db.Members(ctx, drainingKey)
}

// SetDraining sets or clears a node's draining mark.
func (s *Store) SetDraining(ctx context.Context, node string, draining bool) error {
	change := s.db.Redis.SRem
	if draining {
		change = s.db.Redis.SAdd
	}
	return database.Retry(ctx, func() error { return change(ctx, drainingKey, node).Err() })
}
