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
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/credentials/internal/keyservice"
)

const pollInterval = time.Second

// Run checks each organisation's key in a goroutine of its own, until ctx ends. While a revoked key is
// forgotten, Run calls evict repeatedly, which must drop everything that was decrypted with that key.
func (m *Manager) Run(ctx context.Context, evict func(org string)) {
	var running sync.WaitGroup
	defer running.Wait()
	for watched := map[string]bool{}; ctx.Err() == nil; _ = rpc.Sleep(ctx, pollInterval) {
		orgs, _ := m.Organisations(ctx) // The next round tries again.
		for _, org := range orgs {
			if !watched[org] {
				watched[org] = true
				running.Go(func() { m.checkLoop(ctx, org) })
				running.Go(func() { m.evictLoop(ctx, org, evict) })
			}
		}
	}
}

func (m *Manager) checkLoop(ctx context.Context, org string) {
	for ctx.Err() == nil {
		next := time.Now().Add(m.settings.KeyCheckInterval)
		if err := m.check(ctx, org); err != nil && ctx.Err() == nil {
			slog.Warn("could not check an own key", "organisation", org, "error", err)
		}
		_ = rpc.Sleep(ctx, time.Until(next))
		m.closePlugins(ctx, org)
	}
}

func (m *Manager) evictLoop(ctx context.Context, org string, evict func(string)) {
	for r := (Record{Organisation: org}); ctx.Err() == nil; _ = rpc.Sleep(ctx, pollInterval) {
		if r = m.evictRoots(ctx, r); r.forgotten() {
			evict(org)
		}
	}
}

// check tries an organisation's key in its key service, and records the result.
func (m *Manager) check(ctx context.Context, org string) error {
	checked, err := m.Read(ctx, org)
	if err != nil || checked.GetCurrent() == nil {
		return err
	}
	started, cache := time.Now(), m.cacheOf(org)
	root, fetchErr := m.fetch(ctx, org, checked.GetCurrent())
	failure, _ := errors.AsType[*keyservice.Failure](fetchErr)
	var now Record
	save := func(Record) error {
		return m.update(ctx, org, func(r Record, txn *database.Txn) error {
			// Ignore the result if another check or a change of key has happened in the meantime.
			if now = r; r.GetCurrent().GetId() == checked.GetCurrent().GetId() && r.GetCurrent().GetCredentialsId() == checked.GetCurrent().GetCredentialsId() &&
				r.GetStateTime().AsTime().Equal(checked.GetStateTime().AsTime()) {
				m.applyCheck(ctx, r, txn, started, failure)
			}
			return nil
		})
	}
	if checked.revoked() && failure == nil {
		// The revocation must not end while a scheduler is clearing the nodes.
		err = m.withLock(ctx, org, save)
	} else {
		err = save(checked)
	}
	if err != nil || now.forgotten() {
		return err
	}
	if failure != nil {
		root = cache.getRoot(checked.GetCurrent().GetId())
	}
	if root != nil {
		cache.putRoot(root, m.keyringTTL(now))
	}
	return nil
}

// applyCheck updates a record with the result of a check that started at the given time.
func (m *Manager) applyCheck(ctx context.Context, r Record, txn *database.Txn, started time.Time, failure *keyservice.Failure) {
	oldState, interval := r.state(), m.settings.KeyCheckInterval
	switch {
	case failure == nil:
		r.Problem, r.Revocation, r.CheckTime = "", nil, timestamppb.Now()
	case r.revoked():
		// Only a key that works ends a revocation.
	case failure.Revoked:
		// Subtract the interval, because the key may have been revoked just after the previous check.
		end := started.Add(m.settings.RevocationTime - interval - config.RevocationCleanupTime)
		r.Problem, r.Revocation = failure.Reason, &credentialsv1.Revocation{ForgetTime: timestamppb.New(end)}
	case time.Since(r.GetCheckTime().AsTime()) > interval*3/2:
		// The key is unreachable only if no credentials service has used it for longer than one interval.
		r.Problem = failure.Reason
	}
	if r.state() != oldState {
		r.StateTime = timestamppb.Now()
		// A revocation takes effect even if the log cannot be written.
		if err := m.outbox.Add(ctx, txn, stateRecord(r)); err != nil {
			slog.Error("a change of a key's state is not in the audit log", "organisation", r.Organisation, "error", err)
		}
	}
}

// stateRecord is the audit record of a change of state. It names no caller: the key service's own log says
// who made the change.
func stateRecord(r Record) *coppicev1.AuditRecord {
	state, why := "active", "the key works again"
	if r.revoked() {
		state, why = "revoked", r.GetProblem()
	} else if r.GetProblem() != "" {
		state, why = "unreachable", r.GetProblem()
	}
	return &coppicev1.AuditRecord{
		Action: coppicev1.AuditAction_AUDIT_ACTION_ENCRYPTION, Administrative: true,
		Target: "key=" + keyservice.Name(r.GetCurrent().GetKey()) + " state=" + state, Reason: why,
	}
}
