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
	"github.com/coppice/coppice/internal/ownkey"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/foreign"
	"github.com/coppice/coppice/services/credentials/internal/vaults"
)

// requestsKept is how many changes back a request can be repeated.
const requestsKept = 32

// request is any of the calls that change a key.
type request interface {
	proto.Message
	GetRequestId() string
}

// change is one request at work, with the record as it found it.
type change struct {
	*Keeper
	found  ownkey.Record
	digest []byte
}

// perform runs do as the only change of the organisation's key, unless it has been done.
func (k *Keeper) perform(ctx context.Context, org string, req request, do func(change) error) error {
	digest := sha256.Sum256([]byte(string(proto.MessageName(req)) + " " + req.GetRequestId()))
	return k.Exclusively(ctx, org, func(r ownkey.Record) error {
		if req.GetRequestId() != "" && slices.ContainsFunc(r.GetRequests(), func(done []byte) bool { return bytes.Equal(done, digest[:]) }) {
			return nil
		}
		return do(change{k, r, digest[:]})
	})
}

// commit applies a change to the record as it is by now.
func (c change) commit(ctx context.Context, apply func(ownkey.Record) error) error {
	if err := c.Enter(ctx, c.found.Organisation); err != nil {
		return err
	}
	return c.Update(ctx, c.found.Organisation, func(r ownkey.Record, _ *database.Txn) error {
		r.Requests = append(r.Requests, c.digest)
		r.Requests = r.GetRequests()[max(0, len(r.GetRequests())-requestsKept):]
		return apply(r)
	})
}

// Set moves an organisation to a key, or gives the one that it has new credentials.
func (k *Keeper) Set(ctx context.Context, org string, req *coppicev1.SetEncryptionKeyRequest) error {
	if err := k.services.Check(req.GetKey(), req.GetCredentials()); err != nil {
		return err
	}
	err := k.perform(ctx, org, req, func(c change) error {
		key, err := k.services.Open(org, req.GetKey(), req.GetCredentials())
		if err != nil {
			return untaken(noPlugin(org, err))
		}
		defer key.Close()
		for _, own := range []*credentialsv1.OwnKey{c.found.GetPresent(), c.found.GetPrevious()} {
			if own == nil {
				continue
			}
			// Whatever its address, the key that opens the root key is the same key.
			if _, err := unwrapRoot(ctx, key, own); err == nil || samePlace(own.GetKey(), req.GetKey()) {
				return c.replaceCredentials(ctx, own, req, err)
			}
		}
		if err := c.mayMove(ctx); err != nil {
			return err
		}
		next := &credentialsv1.OwnKey{Key: req.GetKey()}
		root, err := newRoot(ctx, key, next)
		if err != nil {
			return err
		}
		if next.CredentialsId, err = c.keepCredentials(ctx, req.GetCredentials()); err != nil {
			return err
		}
		return c.move(ctx, next, root)
	})
	if err != nil {
		return err
	}
	// New credentials may end an outage or a revocation.
	return k.check(ctx, org)
}

func samePlace(a, b *coppicev1.EncryptionKey) bool {
	return proto.Equal(a.GetTransit(), b.GetTransit()) && proto.Equal(a.GetKms(), b.GetKms())
}

// replaceCredentials takes credentials that have failed their trial only if they can
// make nothing worse. Above all, a mistake must not become a revocation.
func (c change) replaceCredentials(ctx context.Context, own *credentialsv1.OwnKey, req *coppicev1.SetEncryptionKeyRequest, trial error) error {
	if failure, failed := errors.AsType[*foreign.Failure](trial); failed {
		if own != c.found.GetPresent() || c.found.GetProblem() == "" || failure.Login || (failure.Revoked && !c.found.Revoked()) {
			return untaken(failure)
		}
	}
	id, err := c.keepCredentials(ctx, req.GetCredentials())
	if err != nil {
		return err
	}
	err = c.commit(ctx, func(r ownkey.Record) error {
		for _, one := range []*credentialsv1.OwnKey{r.GetPresent(), r.GetPrevious()} {
			if one.GetCredentialsId() == own.GetCredentialsId() {
				one.Key, one.CredentialsId = req.GetKey(), id
			}
		}
		return nil
	})
	if err == nil {
		c.sweep(ctx, c.found)
	}
	return err
}

// Rotate makes a new root key under the newest version of the organisation's key.
func (k *Keeper) Rotate(ctx context.Context, org string, req *coppicev1.RotateEncryptionKeyRequest) error {
	return k.perform(ctx, org, req, func(c change) error {
		own := c.found.GetPresent()
		if own == nil {
			return status.Error(codes.FailedPrecondition, "the organisation has no key of its own to rotate: see `coppice encryption set`")
		}
		if err := c.mayMove(ctx); err != nil {
			return err
		}
		key, err := k.open(ctx, org, own)
		if err != nil {
			return untaken(err)
		}
		next := &credentialsv1.OwnKey{Key: own.GetKey(), CredentialsId: own.GetCredentialsId()}
		root, err := newRoot(ctx, key, next)
		if err != nil {
			return err
		}
		return c.move(ctx, next, root)
	})
}

// Unset goes back to the deployment's vault.
func (k *Keeper) Unset(ctx context.Context, org string, req *coppicev1.UnsetEncryptionKeyRequest) error {
	return k.perform(ctx, org, req, func(c change) error {
		if c.found.GetPresent() == nil {
			return nil
		}
		if err := c.mayMove(ctx); err != nil {
			return err
		}
		return c.move(ctx, nil, nil)
	})
}

// mayMove lets data leave a key only with its service's consent, given just now.
func (c change) mayMove(ctx context.Context) error {
	r := c.found
	switch {
	case r.Revoked():
		return r.Refusal()
	case r.GetRewrapping():
		return status.Error(codes.FailedPrecondition, "the last change of the key is not finished: see `coppice encryption show`")
	case r.GetPresent() == nil:
		return nil
	}
	root, err := c.fetch(ctx, r.Organisation, r.GetPresent())
	if err != nil {
		return status.Errorf(codes.FailedPrecondition, "the key in use must work for a change, but %v", err)
	}
	c.holding(r.Organisation).hold(root, c.heldFor(r))
	return nil
}

// newRoot tries a key both ways, and gives own the root key that it was tried with.
func newRoot(ctx context.Context, key *foreign.Key, own *credentialsv1.OwnKey) (root rootKey, err error) {
	root = make(rootKey, rootKeySize)
	rand.Read(root)
	own.Id = root.id()
	if own.WrappedRoot, err = key.Wrap(ctx, root); err == nil {
		_, err = unwrapRoot(ctx, key, own)
	}
	if err != nil {
		return nil, untaken(err)
	}
	return root, nil
}

func untaken(why error) error {
	return status.Errorf(codes.FailedPrecondition, "the key was tried, and nothing has changed: %v", why)
}

// move makes next the key that data keys are to be wrapped by.
func (c change) move(ctx context.Context, next *credentialsv1.OwnKey, root rootKey) error {
	err := c.commit(ctx, func(r ownkey.Record) error {
		now := timestamppb.Now()
		r.Previous, r.Present, r.Rewrapping = r.GetPresent(), next, true
		r.Problem, r.ChangeTime, r.StateTime, r.CheckTime = "", now, now, now
		return r.Refusal()
	})
	if err == nil && next != nil {
		c.holding(c.found.Organisation).hold(root, c.settings.RevocationTime)
	}
	return err
}

// Finish ends the change of that time, after which nothing needs the previous key.
func (k *Keeper) Finish(ctx context.Context, org string, changed *timestamppb.Timestamp) error {
	return k.Exclusively(ctx, org, func(before ownkey.Record) error {
		err := k.Update(ctx, org, func(r ownkey.Record, _ *database.Txn) error {
			if proto.Equal(r.GetChangeTime(), changed) {
				r.Previous, r.Rewrapping = nil, false
			}
			return nil
		})
		if err == nil {
			k.sweep(ctx, before)
		}
		return err
	})
}

// Drop lets go of the keys of an organisation that was deleted, whatever is under them.
func (k *Keeper) Drop(ctx context.Context, org string) error {
	return k.Exclusively(ctx, org, func(before ownkey.Record) error {
		if len(credentialsNames(before)) == 0 {
			return nil
		}
		err := k.Update(ctx, org, func(r ownkey.Record, _ *database.Txn) error {
			r.Reset()
			return nil
		})
		if err == nil {
			k.sweep(ctx, before)
		}
		return err
	})
}

// Erase refuses a deleted organisation every key from now on, and deletes any credentials that
// Drop has left in the vault.
func (k *Keeper) Erase(ctx context.Context, org string) error {
	return k.Exclusively(ctx, org, func(ownkey.Record) error {
		if err := k.Update(ctx, org, func(r ownkey.Record, _ *database.Txn) error {
			r.Erased = true
			return nil
		}); err != nil {
			return err
		}
		names, err := k.vaults.List(ctx, credentialsName(org, ""))
		for _, name := range names {
			err = cmp.Or(err, k.vaults.Delete(ctx, name))
		}
		return err
	})
}

func (c change) keepCredentials(ctx context.Context, credentials *coppicev1.EncryptionCredentials) (id string, err error) {
	id = rand.Text()
	if err := c.vaults.Put(ctx, credentialsName(c.found.Organisation, id), &credentialsv1.KeyCredentials{Credentials: credentials}); err != nil {
		return "", err
	}
	return id, nil
}

// sweep deletes the credentials that are no longer used, and any that a crash has left.
func (k *Keeper) sweep(ctx context.Context, before ownkey.Record) {
	org := before.Organisation
	r, err := k.Read(ctx, org)
	if err != nil {
		return
	}
	names, err := k.vaults.List(ctx, credentialsName(org, ""))
	// A list may lag.
	for _, name := range append(names, credentialsNames(before)...) {
		if !usesCredentials(r, path.Base(name)) {
			err = errors.Join(err, k.vaults.Delete(ctx, name))
		}
	}
	if err != nil {
		slog.Warn("could not delete an own key's old credentials, which the next change tries again", "organisation", org, "error", err)
	}
}

func credentialsNames(r ownkey.Record) (names []string) {
	for _, own := range []*credentialsv1.OwnKey{r.GetPresent(), r.GetPrevious()} {
		if own != nil {
			names = append(names, credentialsName(r.Organisation, own.GetCredentialsId()))
		}
	}
	return slices.Compact(names)
}

// Migrate copies every own key's credentials to the present vault.
func (k *Keeper) Migrate(ctx context.Context, tally *vaults.Tally) error {
	orgs, err := k.Organisations(ctx)
	for _, org := range orgs {
		err = errors.Join(err, k.Exclusively(ctx, org, func(r ownkey.Record) error {
			for _, name := range credentialsNames(r) {
				moved, err := k.vaults.Move(ctx, name)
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
