// Package revocation handles an organisation that revokes its own encryption key. Its sessions are
// paused, stored while the key is still usable, and then purged from the nodes. If the key comes
// back, so do the sessions.
//
// The credentials service owns each key's state. This package polls it, and reports its progress.
package revocation

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/perorg"
)

const (
	// startTimeout is how long a scheduler that is starting waits for the credentials service.
	startTimeout = time.Minute
	// checkTimeout is short because nodes' reports call CheckRevoked.
	checkTimeout = time.Second
)

// Keys reads the state of organisations' own keys, and remembers which are revoked.
type Keys struct {
	Service credentialsv1.OwnKeyServiceClient
	Jobs    *background.Jobs

	// revoked maps each organisation whose key was revoked when it was last read to its refusal.
	revoked sync.Map
}

func isRevoked(key *credentialsv1.OwnKeyState) bool { return key.GetRefusal() != "" }

// Organisations lists the organisations that have, or have had, their own key.
func (k *Keys) Organisations(ctx context.Context) ([]string, error) {
	response, err := k.Service.ListOwnKeys(ctx, &credentialsv1.ListOwnKeysRequest{})
	return response.GetOrganisations(), err
}

// Read returns the state of an organisation's own key.
func (k *Keys) Read(ctx context.Context, org string) (*credentialsv1.OwnKeyState, error) {
	response, err := k.Service.GetOwnKey(ctx, &credentialsv1.GetOwnKeyRequest{Organisation: org})
	switch key := response.GetState(); {
	case err != nil:
	case isRevoked(key):
		k.revoked.Store(org, status.Error(codes.FailedPrecondition, key.GetRefusal()))
	default:
		k.revoked.Delete(org)
	}
	return response.GetState(), err
}

// ReadAll must succeed before the first request is served, or a revoked key would go unnoticed.
func (k *Keys) ReadAll(ctx context.Context) error {
	return rpc.Wrap(retry.WhileUnavailable(ctx, startTimeout, func() error {
		orgs, err := k.Organisations(ctx)
		return cmp.Or(err, perorg.Each(orgs, func(org string) error {
			_, err := k.Read(ctx, org)
			return err
		}))
	}), "ask the credentials service which keys are revoked")
}

// CheckRevoked returns an error if an organisation's key is revoked. It is on the path of every
// command, so it asks the credentials service only if the key was revoked when it was last read.
// If that service does not answer, the key still counts as revoked.
func (k *Keys) CheckRevoked(org string) error {
	if k.lastRefusal(org) == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(k.Jobs.Context(), checkTimeout)
	defer cancel()
	_, _ = k.Read(ctx, org)
	return k.lastRefusal(org)
}

func (k *Keys) lastRefusal(org string) error {
	found, _ := k.revoked.Load(org)
	refusal, _ := found.(error)
	return refusal
}

// UnlessRevoked makes a background pass skip the organisations whose key is revoked.
func (k *Keys) UnlessRevoked(pass func(context.Context, string) error) func(context.Context, string) error {
	return func(ctx context.Context, org string) error {
		if _, revoked := k.revoked.Load(org); revoked {
			return nil
		}
		return pass(ctx, org)
	}
}

// cleanup removes data under a key's lock. Its result, unless nil, is stored even if it also fails.
type cleanup func(context.Context, *credentialsv1.OwnKeyState) (*credentialsv1.CleanupResult, error)

// withLock keeps a revocation from ending while do runs. It cancels do if the lock is lost.
func (k *Keys) withLock(ctx context.Context, org string, do cleanup) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := k.Service.LockForCleanup(ctx)
	if err != nil {
		return err
	}
	// If a Send fails, Recv returns the reason.
	_ = stream.Send(&credentialsv1.LockForCleanupRequest{Step: &credentialsv1.LockForCleanupRequest_Organisation{Organisation: org}})
	locked, err := stream.Recv()
	if err != nil {
		return err
	}
	ended := make(chan error, 1)
	go func() {
		defer cancel()
		_, err := stream.Recv()
		ended <- err
	}()
	result, failure := do(ctx, locked.GetState())
	if result != nil {
		_ = stream.Send(&credentialsv1.LockForCleanupRequest{Step: &credentialsv1.LockForCleanupRequest_Result{Result: result}})
	}
	_ = stream.CloseSend()
	if err := <-ended; !errors.Is(err, io.EOF) {
		return cmp.Or(err, failure)
	}
	return failure
}
