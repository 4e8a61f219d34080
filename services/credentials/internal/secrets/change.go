package secrets

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/keys"
)

const (
	maxSecrets = 100_000
	// receiptsKept is how long a request can be repeated.
	receiptsKept = 24 * time.Hour
)

// Set makes or replaces a secret.
func (s *Store) Set(ctx context.Context, org string, req *coppicev1.SetSecretRequest) (*coppicev1.Secret, error) {
	// The key also enters the organisation among those whose chores are done.
	key, err := s.ring.Key(ctx, org)
	if err != nil {
		return nil, err
	}
	r, err := s.receiptFor(ctx, org, cmp.Or(req.GetRequestId(), rand.Text()), key, req)
	if err != nil || r.stored != "" {
		return r.GetSecret(), err
	}
	if req.GetSecret().GetKind() == coppicev1.SecretKind_SECRET_KIND_OAUTH {
		return nil, invalid("an OAuth secret comes of signing in: use `coppice secret connect`")
	}
	secret, err := normalise(req.GetSecret())
	if err != nil {
		return nil, err
	}
	value, err := checkValue(secret, req.GetValue())
	if err != nil {
		return nil, err
	}
	valueID, err := s.stage(ctx, org, &credentialsv1.SecretValue{Value: value})
	if err != nil {
		return nil, err
	}
	return s.install(ctx, r, secret, valueID, nil)
}

// install makes a staged value a secret's, and so answers the request of a receipt.
func (s *Store) install(ctx context.Context, r *receipt, secret *coppicev1.Secret, valueID string, refresh *timestamppb.Timestamp) (*coppicev1.Secret, error) {
	err := untilApplied(func() error {
		state, err := s.looseState(ctx, r.org, valueID)
		if err != nil {
			return err
		}
		if state != pending {
			return status.Errorf(codes.Aborted, "setting %s took over %v: do it again", secret.GetName(), pendingFor)
		}
		// A repeat of this request may have overtaken it.
		if err := s.reread(ctx, r); err != nil || r.answered() {
			secret = r.GetSecret()
			return err
		}
		old, err := s.read(ctx, r.org, address(secret.GetName(), secret.GetScope()))
		if err == nil && old.stored == "" {
			err = s.checkRoom(ctx, r.org)
		}
		if err != nil {
			return err
		}
		secret.UpdateTime = timestamppb.Now()
		txn := s.replace(old, &credentialsv1.SecretRecord{Secret: secret, ValueId: valueID})
		forget(txn, valueID, pending)
		if refresh != nil {
			schedule(txn, refreshChore+old.address, refresh.AsTime())
		}
		r.write(txn, secret, "")
		return s.commit(ctx, r.org, txn, coppicev1.AuditAction_AUDIT_ACTION_SET_SECRET, secret)
	})
	return secret, err
}

func (s *Store) checkRoom(ctx context.Context, org string) error {
	count, err := database.Get(ctx, func() (int64, error) { return s.db.Redis.HLen(ctx, database.OrgKey(org, recordsKey)).Result() })
	if count >= maxSecrets {
		return status.Errorf(codes.ResourceExhausted, "an organisation has at most %d secrets: remove some with `coppice secret rm`", maxSecrets)
	}
	return err
}

// Delete revokes a secret. That needs no vault: the value is deleted afterwards.
func (s *Store) Delete(ctx context.Context, org string, req *coppicev1.DeleteSecretRequest) error {
	requestID := cmp.Or(req.GetRequestId(), rand.Text())
	return untilApplied(func() error {
		old, err := s.read(ctx, org, address(req.GetName(), req.GetScope()))
		if err != nil {
			return err
		}
		r, err := s.receiptFor(ctx, org, requestID, nil, req)
		if err != nil || r.answered() {
			return err
		}
		if old.stored == "" {
			return status.Errorf(codes.NotFound, "there is no secret %.80q in the scope %s: see `coppice secret ls`", req.GetName(), scopeText(req.GetScope()))
		}
		txn := s.replace(old, nil)
		r.write(txn, old.GetSecret(), "")
		return s.commit(ctx, org, txn, coppicev1.AuditAction_AUDIT_ACTION_DELETE_SECRET, old.GetSecret())
	})
}

// commit applies a change of a secret together with the record of who made it.
func (s *Store) commit(ctx context.Context, org string, txn *database.Txn, action coppicev1.AuditAction, secret *coppicev1.Secret) error {
	r, scope := rpc.IncomingOrigin(ctx), secret.GetScope()
	r.Action, r.Outcome, r.Secrets = action, coppicev1.AuditOutcome_AUDIT_OUTCOME_SUCCEEDED, []string{secret.GetName()}
	r.Scope, r.SessionId, r.Project = scope, scope.GetSession(), scope.GetProject()
	return s.audit.Commit(ctx, org, txn, r)
}

// receipt is what is remembered of a request. stored is empty if nothing is yet.
type receipt struct {
	org, key, stored string
	*credentialsv1.SecretReceipt
}

func newReceipt(org, id string) *receipt {
	key := database.OrgKey(org, receiptKey, fmt.Sprintf("%x", sha256.Sum256([]byte(id))))
	return &receipt{org: org, key: key, SecretReceipt: &credentialsv1.SecretReceipt{}}
}

// receiptFor reads a request's receipt. A request that holds a value needs the key.
func (s *Store) receiptFor(ctx context.Context, org, id string, key keys.Key, req proto.Message) (*receipt, error) {
	r := newReceipt(org, id)
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(req)
	if err != nil {
		return r, err
	}
	r.Digest = key.Digest(string(proto.MessageName(req)), encoded)
	return r, s.reread(ctx, r)
}

func (s *Store) reread(ctx context.Context, r *receipt) (err error) {
	digest := r.GetDigest()
	r.stored, err = s.db.Read(ctx, r.key, "record", r.SecretReceipt)
	if err == nil && digest != nil && !bytes.Equal(digest, r.GetDigest()) {
		return invalid("the request id was used for another request: give each its own")
	}
	return err
}

func (r *receipt) answered() bool { return r.stored != "" && r.GetValueId() == "" }

func (r *receipt) write(txn *database.Txn, secret *coppicev1.Secret, valueID string) {
	txn.Guard(r.key, "record", r.stored)
	txn.Do("HSET", r.key, "record", txn.Encode(&credentialsv1.SecretReceipt{Digest: r.GetDigest(), Secret: secret, ValueId: valueID}))
	txn.Do("EXPIRE", r.key, int(receiptsKept.Seconds()))
}
