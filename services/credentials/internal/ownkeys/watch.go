package ownkeys

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ownkey"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/foreign"
)

const lookEvery = time.Second

// Run checks each key, apart from the others, until ctx ends. For as long as one is
// forgotten it calls forget, which must drop whatever that key has opened.
func (k *Keeper) Run(ctx context.Context, forget func(org string)) {
	var running sync.WaitGroup
	defer running.Wait()
	for watched := map[string]bool{}; ctx.Err() == nil; _ = rpc.Sleep(ctx, lookEvery) {
		orgs, _ := k.Organisations(ctx) // The next turn tries again.
		for _, org := range orgs {
			if !watched[org] {
				watched[org] = true
				running.Go(func() { k.keepChecking(ctx, org) })
				running.Go(func() { k.keepForgetting(ctx, org, forget) })
			}
		}
	}
}

func (k *Keeper) keepChecking(ctx context.Context, org string) {
	for ctx.Err() == nil {
		next := time.Now().Add(k.settings.KeyCheckInterval)
		if err := k.check(ctx, org); err != nil && ctx.Err() == nil {
			slog.Warn("could not check an own key", "organisation", org, "error", err)
		}
		_ = rpc.Sleep(ctx, time.Until(next))
		k.closePlugins(ctx, org)
	}
}

func (k *Keeper) keepForgetting(ctx context.Context, org string, forget func(string)) {
	for r := (ownkey.Record{Organisation: org}); ctx.Err() == nil; _ = rpc.Sleep(ctx, lookEvery) {
		if r = k.dropRoots(ctx, r); r.Forgotten() {
			forget(org)
		}
	}
}

// check asks the key service, and records what has changed.
func (k *Keeper) check(ctx context.Context, org string) error {
	asked, err := k.Read(ctx, org)
	if err != nil || asked.GetPresent() == nil {
		return err
	}
	began, h := time.Now(), k.holding(org)
	root, refusal := k.fetch(ctx, org, asked.GetPresent())
	failure, _ := errors.AsType[*foreign.Failure](refusal)
	var now ownkey.Record
	note := func(ownkey.Record) error {
		return k.Update(ctx, org, func(r ownkey.Record, txn *database.Txn) error {
			// Another check, or a change, may have overtaken this one.
			if now = r; r.GetPresent().GetId() == asked.GetPresent().GetId() && r.GetPresent().GetCredentialsId() == asked.GetPresent().GetCredentialsId() &&
				r.GetStateTime().AsTime().Equal(asked.GetStateTime().AsTime()) {
				k.conclude(ctx, r, txn, began, failure)
			}
			return nil
		})
	}
	if asked.Revoked() && failure == nil {
		// Sessions must not come back while a node is being cleared.
		err = k.Exclusively(ctx, org, note)
	} else {
		err = note(asked)
	}
	if err != nil || now.Forgotten() {
		return err
	}
	if failure != nil {
		root = h.root(asked.GetPresent().GetId())
	}
	if root != nil {
		h.hold(root, k.heldFor(now))
	}
	return nil
}

// conclude changes a record by the result of a check that began at some time.
func (k *Keeper) conclude(ctx context.Context, r ownkey.Record, txn *database.Txn, began time.Time, failure *foreign.Failure) {
	was, interval := r.State(), k.settings.KeyCheckInterval
	switch {
	case failure == nil:
		r.Problem, r.Revocation, r.CheckTime = "", nil, timestamppb.Now()
	case r.Revoked():
		// Only a key that works ends a revocation.
	case failure.Revoked:
		// It may have been revoked just after the check before this one.
		end := began.Add(k.settings.RevocationTime - interval - config.RevocationCleanupTime)
		r.Problem, r.Revocation = failure.Why, &credentialsv1.Revocation{ForgetTime: timestamppb.New(end)}
	case time.Since(r.GetCheckTime().AsTime()) > interval*3/2:
		// One failure is no outage, nor is one that other credentials services do not have.
		r.Problem = failure.Why
	}
	if r.State() != was {
		r.StateTime = timestamppb.Now()
		// A revocation takes effect even if the log cannot be written.
		if err := k.audit.Stage(ctx, r.Organisation, txn, stateRecord(r)); err != nil {
			slog.Error("a change of a key's state is not in the audit log", "organisation", r.Organisation, "error", err)
		}
	}
}

// stateRecord tells of a change that was made in the key service, whose own log says by whom.
func stateRecord(r ownkey.Record) *coppicev1.AuditRecord {
	state, why := "active", "the key works again"
	if r.Revoked() {
		state, why = "revoked", r.GetProblem()
	} else if r.GetProblem() != "" {
		state, why = "unreachable", r.GetProblem()
	}
	return &coppicev1.AuditRecord{
		Action: coppicev1.AuditAction_AUDIT_ACTION_ENCRYPTION, Administrative: true,
		Target: "key=" + foreign.Name(r.GetPresent().GetKey()) + " state=" + state, Reason: why,
	}
}
