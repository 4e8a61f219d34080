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
	"github.com/coppice/coppice/internal/symkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	maxSecrets = 100_000
	// receiptTTL is how long a request can be repeated.
	receiptTTL = 24 * time.Hour
)

// Set creates or replaces a secret.
func (s *Store) Set(ctx context.Context, org string, req *coppicev1.SetSecretRequest) (*coppicev1.Secret, error) {
	// This also adds the organisation to the list of those whose jobs are run.
	key, err := s.dataKeys.Get(ctx, org)
	if err != nil {
		return nil, err
	}
	r, err := s.receiptFor(ctx, org, cmp.Or(req.GetRequestId(), rand.Text()), key, req)
	if err != nil || r.stored != "" {
		return r.GetSecret(), err
	}
	if req.GetSecret().GetKind() == coppicev1.SecretKind_SECRET_KIND_OAUTH {
		return nil, invalid("an OAuth secret is created by signing in: use `coppice secret connect`")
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

// install points a secret at a staged value, and completes the request's receipt.
func (s *Store) install(ctx context.Context, r *receipt, secret *coppicev1.Secret, valueID string, refresh *timestamppb.Timestamp) (*coppicev1.Secret, error) {
	err := retryOnConflict(func() error {
		state, err := s.unreferencedState(ctx, r.org, valueID)
		if err != nil {
			return err
		}
		if state != pending {
			return status.Errorf(codes.Aborted, "setting %s took over %v: try again", secret.GetName(), pendingTTL)
		}
		// A retry of this request may have completed in the meantime.
		if err := s.readReceipt(ctx, r); err != nil || r.completed() {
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
		unmarkUnreferenced(txn, valueID, pending)
		if refresh != nil {
			s.schedule(txn, refreshJob+old.address, refresh.AsTime())
		}
		r.write(txn, secret, "")
		return s.commit(ctx, txn, coppicev1.AuditAction_AUDIT_ACTION_SET_SECRET, secret)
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

// Delete revokes a secret. It works without the vault, because a job deletes the value later.
func (s *Store) Delete(ctx context.Context, org string, req *coppicev1.DeleteSecretRequest) error {
	requestID := cmp.Or(req.GetRequestId(), rand.Text())
	return retryOnConflict(func() error {
		old, err := s.read(ctx, org, address(req.GetName(), req.GetScope()))
		if err != nil {
			return err
		}
		r, err := s.receiptFor(ctx, org, requestID, nil, req)
		if err != nil || r.completed() {
			return err
		}
		if old.stored == "" {
			return status.Errorf(codes.NotFound, "there is no secret %.80q in the scope %s: see `coppice secret ls`", req.GetName(), scopeText(req.GetScope()))
		}
		txn := s.replace(old, nil)
		r.write(txn, old.GetSecret(), "")
		return s.commit(ctx, txn, coppicev1.AuditAction_AUDIT_ACTION_DELETE_SECRET, old.GetSecret())
	})
}

// commit applies a change of a secret in one transaction with its audit record.
func (s *Store) commit(ctx context.Context, txn *database.Txn, action coppicev1.AuditAction, secret *coppicev1.Secret) error {
	r, scope := rpc.IncomingOrigin(ctx), secret.GetScope()
	r.Action, r.Outcome, r.Secrets = action, coppicev1.AuditOutcome_AUDIT_OUTCOME_SUCCEEDED, []string{secret.GetName()}
	r.Scope, r.SessionId, r.Project = scope, scope.GetSession(), scope.GetProject()
	if err := s.outbox.Add(ctx, txn, r); err != nil {
		return err
	}
	return txn.Commit(ctx)
}

// receipt records a request, so that a retry is not applied twice. stored is empty for a new request.
type receipt struct {
	org, key, stored string
	*credentialsv1.SecretReceipt
}

func newReceipt(org, id string) *receipt {
	key := database.OrgKey(org, receiptKey, fmt.Sprintf("%x", sha256.Sum256([]byte(id))))
	return &receipt{org: org, key: key, SecretReceipt: &credentialsv1.SecretReceipt{}}
}

// receiptFor reads a request's receipt. If the request contains a secret value, pass the data key, so that
// the stored digest cannot be used to guess the value.
func (s *Store) receiptFor(ctx context.Context, org, id string, key symkey.Key, req proto.Message) (*receipt, error) {
	r := newReceipt(org, id)
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(req)
	if err != nil {
		return r, err
	}
	r.Digest = key.MAC(string(proto.MessageName(req)), encoded)
	return r, s.readReceipt(ctx, r)
}

func (s *Store) readReceipt(ctx context.Context, r *receipt) (err error) {
	digest := r.GetDigest()
	r.stored, err = s.db.Read(ctx, r.key, "record", r.SecretReceipt)
	if err == nil && digest != nil && !bytes.Equal(digest, r.GetDigest()) {
		return invalid("the request id was used for another request: give each its own")
	}
	return err
}

func (r *receipt) completed() bool { return r.stored != "" && r.GetValueId() == "" }

func (r *receipt) write(txn *database.Txn, secret *coppicev1.Secret, valueID string) {
	txn.Guard(r.key, "record", r.stored)
	txn.Do("HSET", r.key, "record", txn.Encode(&credentialsv1.SecretReceipt{Digest: r.GetDigest(), Secret: secret, ValueId: valueID}))
	txn.Do("EXPIRE", r.key, int(receiptTTL.Seconds()))
}
