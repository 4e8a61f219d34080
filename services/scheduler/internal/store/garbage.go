package store

import (
	"context"
	"slices"
	"time"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

const (
	// InStorage takes the place of a node's id for garbage that is in object storage.
	InStorage = ""

	// garbageTTL is how long the garbage list of an absent node is kept.
	garbageTTL   = 90 * 24 * time.Hour
	garbageBatch = 64
)

// AddGarbage records that a node has snapshots to remove.
func (t *Txn) AddGarbage(node string, snapshots *nodev1.SnapshotRef) {
	t.db.Do("SADD", t.db.Key(garbageList, node), t.db.Encode(&recordv1.Garbage{Node: node, Snapshot: snapshots}))
	t.listNode(garbageList, node)
	if node != InStorage {
		t.db.Do("EXPIRE", t.db.Key(garbageList, node), int(garbageTTL.Seconds()))
	}
}

// NodesWithGarbage returns those of the given nodes that have snapshots to remove.
func (s *Store) NodesWithGarbage(ctx context.Context, org string, nodes []string) ([]string, error) {
	listed, err := s.db.Members(ctx, nodesWith(org, garbageList))
	return slices.DeleteFunc(listed, func(node string) bool { return !slices.Contains(nodes, node) }), err
}

// CollectGarbage calls remove for each entry of a node's garbage list, and deletes the entry if
// that succeeds. It stops at the first failure. The order is random, so that one bad entry cannot
// block the rest.
func (s *Store) CollectGarbage(ctx context.Context, org, node string, remove func(*nodev1.SnapshotRef) error) error {
	key := database.OrgKey(org, garbageList, node)
	for {
		members, err := database.Get(ctx, func() ([]string, error) { return s.db.Redis.SRandMemberN(ctx, key, garbageBatch).Result() })
		if err != nil {
			return err
		}
		if len(members) == 0 {
			txn := s.Begin(org)
			txn.unlistNodeIfEmpty(garbageList, node)
			return txn.Commit(ctx)
		}
		for _, member := range members {
			garbage := &recordv1.Garbage{}
			if err := record.Unmarshal([]byte(member), garbage); err != nil {
				return err
			}
			if err := remove(garbage.GetSnapshot()); err != nil {
				return err
			}
			if err := database.Retry(ctx, func() error { return s.db.Redis.SRem(ctx, key, member).Err() }); err != nil {
				return err
			}
		}
	}
}

// WasDeleted reports whether a session without a record was deleted, as opposed to lost by Redis.
// If a node was away for longer than the tombstone lasts, its garbage list still has the answer.
func (s *Store) WasDeleted(ctx context.Context, org, node, sessionID string) (bool, error) {
	if mark, err := s.db.Field(ctx, database.OrgKey(org, "deleted", sessionID), "deleted"); mark != "" || err != nil {
		return mark != "", err
	}
	member, err := record.Marshal(&recordv1.Garbage{Node: node, Snapshot: &nodev1.SnapshotRef{Organisation: org, SessionId: sessionID}})
	if err != nil {
		return false, err
	}
	return database.Get(ctx, func() (bool, error) {
		return s.db.Redis.SIsMember(ctx, database.OrgKey(org, garbageList, node), member).Result()
	})
}
