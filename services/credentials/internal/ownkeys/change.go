package ownkeys

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"log/slog"
	"path"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/symkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/keyservice"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// maxRememberedRequests is how many of the latest requests are recognised when they are retried.
const maxRememberedRequests = 32

// request is any of the calls that change a key.
type request interface {
	proto.Message
	GetRequestId() string
}

// change is a request in progress, with the record as it was at the start.
type change struct {
	*Manager
	before Record
	digest []byte
}

// runChange calls do under the organisation's lock, unless the request has already been applied.
func (m *Manager) runChange(ctx context.Context, org string, req request, do func(change) error) error {
	digest := sha256.Sum256([]byte(string(proto.MessageName(req)) + " " + req.GetRequestId()))
	return m.withLock(ctx, org, func(r Record) error {
		if req.GetRequestId() != "" && slices.ContainsFunc(r.GetRequests(), func(done []byte) bool { return bytes.Equal(done, digest[:]) }) {
			return nil
		}
		return do(change{m, r, digest[:]})
	})
}

// commit applies the change to the latest record, and remembers the request.
func (c change) commit(ctx context.Context, apply func(Record) error) error {
	if err := c.register(ctx, c.before.Organisation); err != nil {
		return err
	}
	return c.update(ctx, c.before.Organisation, func(r Record, _ *database.Txn) error {
		r.Requests = append(r.Requests, c.digest)
		r.Requests = r.GetRequests()[max(0, len(r.GetRequests())-maxRememberedRequests):]
		return apply(r)
	})
}

// Set switches an organisation to a key. If that is the key in use, it replaces only the credentials.
func (m *Manager) Set(ctx context.Context, org string, req *coppicev1.SetEncryptionKeyRequest) error {
	if err := m.connector.Check(req.GetKey(), req.GetCredentials()); err != nil {
		return err
	}
	err := m.runChange(ctx, org, req, func(c change) error {
		key, err := m.connector.Open(org, req.GetKey(), req.GetCredentials())
		if err != nil {
			return errRejected(errNoPlugin(org, err))
		}
		defer key.Close()
		for _, own := range []*credentialsv1.OwnKey{c.before.GetCurrent(), c.before.GetPrevious()} {
			if own == nil {
				continue
			}
			// A key that unwraps the root key is the same key, even at another address.
			if _, err := unwrapRoot(ctx, key, own); err == nil || sameAddress(own.GetKey(), req.GetKey()) {
				return c.replaceCredentials(ctx, own, req, err)
			}
		}
		if err := c.checkMaySwitch(ctx); err != nil {
			return err
		}
		next := &credentialsv1.OwnKey{Key: req.GetKey()}
		root, err := newRoot(ctx, key, next)
		if err != nil {
			return err
		}
		if next.CredentialsId, err = c.storeCredentials(ctx, req.GetCredentials()); err != nil {
			return err
		}
		return c.switchTo(ctx, next, root)
	})
	if err != nil {
		return err
	}
	// New credentials may end an outage or a revocation.
	return m.check(ctx, org)
}

func sameAddress(a, b *coppicev1.EncryptionKey) bool {
	return proto.Equal(a.GetTransit(), b.GetTransit()) && proto.Equal(a.GetKms(), b.GetKms())
}

// replaceCredentials stores new credentials for a key. Credentials that failed their test are accepted
// only if they cannot make matters worse: in particular, a mistake must not turn into a revocation.
func (c change) replaceCredentials(ctx context.Context, own *credentialsv1.OwnKey, req *coppicev1.SetEncryptionKeyRequest, testErr error) error {
	if failure, failed := errors.AsType[*keyservice.Failure](testErr); failed {
		if own != c.before.GetCurrent() || c.before.GetProblem() == "" || failure.LoginRefused || (failure.Revoked && !c.before.revoked()) {
			return errRejected(failure)
		}
	}
	id, err := c.storeCredentials(ctx, req.GetCredentials())
	if err != nil {
		return err
	}
	err = c.commit(ctx, func(r Record) error {
		for _, one := range []*credentialsv1.OwnKey{r.GetCurrent(), r.GetPrevious()} {
			if one.GetCredentialsId() == own.GetCredentialsId() {
				one.Key, one.CredentialsId = req.GetKey(), id
			}
		}
		return nil
	})
	if err == nil {
		c.deleteUnusedCredentials(ctx, c.before)
	}
	return err
}

// Rotate creates a new root key, wrapped by the newest version of the organisation's key.
func (m *Manager) Rotate(ctx context.Context, org string, req *coppicev1.RotateEncryptionKeyRequest) error {
	return m.runChange(ctx, org, req, func(c change) error {
		own := c.before.GetCurrent()
		if own == nil {
			return status.Error(codes.FailedPrecondition, "the organisation has no key of its own to rotate: see `coppice encryption set`")
		}
		if err := c.checkMaySwitch(ctx); err != nil {
			return err
		}
		key, err := m.open(ctx, org, own)
		if err != nil {
			return errRejected(err)
		}
		next := &credentialsv1.OwnKey{Key: own.GetKey(), CredentialsId: own.GetCredentialsId()}
		root, err := newRoot(ctx, key, next)
		if err != nil {
			return err
		}
		return c.switchTo(ctx, next, root)
	})
}

// Unset goes back to the deployment's vault.
func (m *Manager) Unset(ctx context.Context, org string, req *coppicev1.UnsetEncryptionKeyRequest) error {
	return m.runChange(ctx, org, req, func(c change) error {
		if c.before.GetCurrent() == nil {
			return nil
		}
		if err := c.checkMaySwitch(ctx); err != nil {
			return err
		}
		return c.switchTo(ctx, nil, nil)
	})
}

// checkMaySwitch allows a switch only if the current key works right now. Otherwise a switch could be used
// to escape a revocation.
func (c change) checkMaySwitch(ctx context.Context) error {
	r := c.before
	switch {
	case r.revoked():
		return r.refusal()
	case r.GetRewrapping():
		return status.Error(codes.FailedPrecondition, "the last change of the key is not finished: see `coppice encryption show`")
	case r.GetCurrent() == nil:
		return nil
	}
	root, err := c.fetch(ctx, r.Organisation, r.GetCurrent())
	if err != nil {
		return status.Errorf(codes.FailedPrecondition, "the key in use must work for a change, but %v", err)
	}
	c.cacheOf(r.Organisation).putRoot(root, c.keyringTTL(r))
	return nil
}

// newRoot creates a root key for own, and tests that key can both wrap and unwrap it.
func newRoot(ctx context.Context, key *keyservice.Key, own *credentialsv1.OwnKey) (root rootKey, err error) {
	root = rootKey(symkey.New())
	own.Id = root.id()
	if own.WrappedRoot, err = key.Wrap(ctx, root); err == nil {
		_, err = unwrapRoot(ctx, key, own)
	}
	if err != nil {
		return nil, errRejected(err)
	}
	return root, nil
}

func errRejected(why error) error {
	return status.Errorf(codes.FailedPrecondition, "the key was tried, and nothing has changed: %v", why)
}

// switchTo makes next the current key, and marks the data keys for rewrapping.
func (c change) switchTo(ctx context.Context, next *credentialsv1.OwnKey, root rootKey) error {
	err := c.commit(ctx, func(r Record) error {
		now := timestamppb.Now()
		r.Previous, r.Current, r.Rewrapping = r.GetCurrent(), next, true
		r.Problem, r.ChangeTime, r.StateTime, r.CheckTime = "", now, now, now
		return r.refusal()
	})
	if err == nil && next != nil {
		c.cacheOf(c.before.Organisation).putRoot(root, c.settings.RevocationTime)
	}
	return err
}

// FinishChange completes the change that was made at the given time, and discards the previous key.
func (m *Manager) FinishChange(ctx context.Context, org string, changed *timestamppb.Timestamp) error {
	return m.withLock(ctx, org, func(before Record) error {
		err := m.update(ctx, org, func(r Record, _ *database.Txn) error {
			if proto.Equal(r.GetChangeTime(), changed) {
				r.Previous, r.Rewrapping = nil, false
			}
			return nil
		})
		if err == nil {
			m.deleteUnusedCredentials(ctx, before)
		}
		return err
	})
}

// Erase discards a deleted organisation's own keys and their credentials, and marks it so that it can
// never use a key again.
func (m *Manager) Erase(ctx context.Context, org string) error {
	return m.withLock(ctx, org, func(before Record) error {
		if err := m.update(ctx, org, func(r Record, _ *database.Txn) error {
			r.Reset()
			r.Erased = true
			return nil
		}); err != nil {
			return err
		}
		names, err := m.vaults.List(ctx, credentialsName(org, ""))
		// The vault's list may be out of date, so add the names that were in use.
		for _, name := range append(names, credentialsNames(before)...) {
			err = cmp.Or(err, m.vaults.Delete(ctx, name))
		}
		return err
	})
}

func (c change) storeCredentials(ctx context.Context, credentials *coppicev1.EncryptionCredentials) (id string, err error) {
	id = rand.Text()
	if err := c.vaults.Put(ctx, credentialsName(c.before.Organisation, id), &credentialsv1.KeyCredentials{Credentials: credentials}); err != nil {
		return "", err
	}
	return id, nil
}

// deleteUnusedCredentials deletes the credentials that have been replaced, and any that a crash has left
// behind.
func (m *Manager) deleteUnusedCredentials(ctx context.Context, before Record) {
	org := before.Organisation
	r, err := m.Read(ctx, org)
	if err != nil {
		return
	}
	names, err := m.vaults.List(ctx, credentialsName(org, ""))
	// The vault's list may be out of date, so add the names that were in use.
	for _, name := range append(names, credentialsNames(before)...) {
		if !usesCredentials(r, path.Base(name)) {
			err = errors.Join(err, m.vaults.Delete(ctx, name))
		}
	}
	if err != nil {
		slog.Warn("could not delete an own key's old credentials; the next change will try again", "organisation", org, "error", err)
	}
}

func credentialsNames(r Record) (names []string) {
	for _, own := range []*credentialsv1.OwnKey{r.GetCurrent(), r.GetPrevious()} {
		if own != nil {
			names = append(names, credentialsName(r.Organisation, own.GetCredentialsId()))
		}
	}
	return slices.Compact(names)
}

// Migrate copies every own key's credentials to the current vault.
func (m *Manager) Migrate(ctx context.Context, tally *vaults.Tally) error {
	orgs, err := m.Organisations(ctx)
	for _, org := range orgs {
		err = errors.Join(err, m.withLock(ctx, org, func(r Record) error {
			for _, name := range credentialsNames(r) {
				moved, err := m.vaults.Copy(ctx, name)
				if err != nil {
					return err
				}
				tally.Add(moved)
			}
			return nil
		}))
	}
	return err
}
