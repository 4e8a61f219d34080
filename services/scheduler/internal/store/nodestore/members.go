package nodestore

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/record"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
)

var (
	membersKey = database.GlobalKey("members")
	tokensKey  = database.GlobalKey("join-tokens")
)

// Member reads a node's enrolment, which is nil if it has none.
func (s *Store) Member(ctx context.Context, node string) (*recordv1.Member, error) {
	member := &recordv1.Member{}
	if data, err := s.db.Read(ctx, membersKey, node, member); data == "" || err != nil {
		return nil, err
	}
	return member, nil
}

// PutMember enrols a node, and replaces any earlier enrolment with its id.
func (s *Store) PutMember(ctx context.Context, node string, member *recordv1.Member) error {
	return s.db.Write(ctx, membersKey, node, member)
}

// DeleteMember ends a node's enrolment.
func (s *Store) DeleteMember(ctx context.Context, node string) error {
	return database.Retry(ctx, func() error { return s.db.Redis.HDel(ctx, membersKey, node).Err() })
}

// PutJoinToken stores a token that is valid until it expires, and deletes the expired ones.
func (s *Store) PutJoinToken(ctx context.Context, token string, r *recordv1.JoinToken) error {
	all, err := database.Get(ctx, func() (map[string]string, error) { return s.db.Redis.HGetAll(ctx, tokensKey).Result() })
	if err != nil {
		return err
	}
	for digest, data := range all {
		if old := new(recordv1.JoinToken); record.Unmarshal([]byte(data), old) == nil && old.GetExpireTime().AsTime().Before(time.Now()) {
			s.db.Redis.HDel(ctx, tokensKey, digest) // If this fails, the next call tries again.
		}
	}
	return s.db.Write(ctx, tokensKey, tokenDigest(token), r)
}

// HasJoinToken reports whether a token is valid.
func (s *Store) HasJoinToken(ctx context.Context, token string) (bool, error) {
	r := &recordv1.JoinToken{}
	_, err := s.db.Read(ctx, tokensKey, tokenDigest(token), r)
	return r.GetExpireTime().AsTime().After(time.Now()), err
}

// DeleteJoinTokens revokes all tokens.
func (s *Store) DeleteJoinTokens(ctx context.Context) error {
	return database.Retry(ctx, func() error { return s.db.Redis.Del(ctx, tokensKey).Err() })
}

// Tokens are long and random, so an unsalted hash is enough to protect them.
func tokenDigest(token string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(token))) }
