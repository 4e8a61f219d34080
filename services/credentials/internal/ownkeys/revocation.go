package ownkeys

import (
	"context"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// This service detects a revocation, and schedulers carry it out. They use the methods in this
// file to follow a key's state and to report their progress.

// Describe returns the state of an organisation's key.
func (m *Manager) Describe(ctx context.Context, org string) (*credentialsv1.OwnKeyState, error) {
	r, err := m.Read(ctx, org)
	return m.describe(r), err
}

func (m *Manager) describe(r Record) *credentialsv1.OwnKeyState {
	encryption := &coppicev1.Encryption{
		Key: r.GetCurrent().GetKey(), State: r.state(), StateReason: r.GetProblem(), StateTime: r.GetStateTime(),
		ChangeTime: r.GetChangeTime(), Rewrapping: r.GetRewrapping(),
		RevocationTime: durationpb.New(m.settings.RevocationTime), ForgetTime: r.GetRevocation().GetForgetTime(),
	}
	if r.GetCurrent() != nil {
		encryption.CheckTime = r.GetCheckTime()
	}
	return &credentialsv1.OwnKeyState{
		Encryption: encryption, Refusal: status.Convert(r.refusal()).Message(), Forgotten: r.forgotten(), ClearedNodes: r.GetRevocation().GetClearedNodes(),
	}
}

// ForgetRootKey ends the grace period now, if it is still planned to end at the given time.
func (m *Manager) ForgetRootKey(ctx context.Context, org string, planned *timestamppb.Timestamp) error {
	return m.update(ctx, org, func(r Record, _ *database.Txn) error {
		if r.revoked() && !r.forgotten() && proto.Equal(r.GetRevocation().GetForgetTime(), planned) {
			r.Revocation.ForgetTime = timestamppb.Now()
		}
		return nil
	})
}

// LockForCleanup keeps a revocation from ending while cleanUp runs, and stores its result, if any.
func (m *Manager) LockForCleanup(ctx context.Context, org string, cleanUp func(*credentialsv1.OwnKeyState) (*credentialsv1.CleanupResult, error)) error {
	return m.withLock(ctx, org, func(r Record) error {
		result, err := cleanUp(m.describe(r))
		if result == nil || err != nil {
			return err
		}
		return m.update(ctx, org, func(r Record, _ *database.Txn) error {
			if r.revoked() {
				r.Revocation.Stopped, r.Revocation.ClearedNodes = true, result.GetClearedNodes()
			}
			return nil
		})
	})
}
