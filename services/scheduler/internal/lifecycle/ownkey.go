package lifecycle

import (
	"cmp"
	"context"

	"github.com/coppice/coppice/internal/ownkey"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
)

// OwnKey reads how an organisation's own key stands.
func (m *Manager) OwnKey(ctx context.Context, org string) (ownkey.Record, error) {
	r, err := m.store.OwnKeys().Read(ctx, org)
	switch {
	case err != nil:
	case r.Revoked():
		m.revoked.Store(org, true)
	default:
		m.revoked.Delete(org)
	}
	return r, err
}

// barred says why an organisation can run and read nothing, if so. It asks the database
// only about one whose key was revoked when last read.
func (m *Manager) barred(org string) error {
	if _, revoked := m.revoked.Load(org); !revoked {
		return nil
	}
	r, err := m.OwnKey(m.life, org)
	return cmp.Or(err, r.Refusal())
}

// unlessBarred keeps a pass from organisations whose data the revocation is seeing to.
func (m *Manager) unlessBarred(pass func(context.Context, string) error) func(context.Context, string) error {
	return func(ctx context.Context, org string) error {
		if _, revoked := m.revoked.Load(org); revoked {
			return nil
		}
		return pass(ctx, org)
	}
}

// LearnRevocations must come before the first call is served.
func (m *Manager) LearnRevocations(ctx context.Context) error {
	orgs, err := m.store.OwnKeys().Organisations(ctx)
	return cmp.Or(err, perorg.Each(orgs, func(org string) error {
		_, err := m.OwnKey(ctx, org)
		return err
	}))
}

// followOwnKey does what the state of an organisation's key calls for.
func (m *Manager) followOwnKey(ctx context.Context, org string) error {
	r, err := m.OwnKey(ctx, org)
	if err != nil {
		return err
	}
	chore := func(name string, do func(context.Context, string) error) {
		m.chore(name+" of "+org, stepsTimeout, func(ctx context.Context) error {
			err := do(ctx, org)
			if err != nil {
				_ = rpc.Sleep(ctx, failedKeyChoreWait)
			}
			return err
		})
	}
	switch {
	case r.Forgotten():
		chore("clear the nodes", m.clear)
	case r.Revoked():
		chore("pause the sessions", m.halt)
		chore("store the work", m.save)
	default:
		chore("bring back the sessions", m.revive)
		if r.GetRewrapping() {
			chore("rewrap the keys", m.Rewrap)
		}
	}
	return nil
}

// Rewrap finishes the change of an organisation's own key, if one is under way.
func (m *Manager) Rewrap(ctx context.Context, org string) error {
	r, err := m.OwnKey(ctx, org)
	if err != nil || !r.GetRewrapping() {
		return err
	}
	if _, err := m.peers.Storage.RewrapKeys(ctx, &snapshotterv1.RewrapKeysRequest{Organisation: org}); err != nil {
		return err
	}
	_, err = m.peers.Keys.FinishRewrap(ctx, &credentialsv1.FinishRewrapRequest{Organisation: org, ChangeTime: r.GetChangeTime()})
	return err
}

// DropOwnKey stops the use of a deleted organisation's key service.
func (m *Manager) DropOwnKey(ctx context.Context, org string) error {
	_, err := m.peers.Keys.DropOwnKey(ctx, &credentialsv1.DropOwnKeyRequest{Organisation: org})
	return err
}
