package secrets

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

const (
	// A failed refresh waits as long again as it is overdue, within these.
	minRefreshWait = time.Second
	maxRefreshWait = 10 * time.Minute
)

// refresh renews a secret's OAuth tokens. A provider may accept a refresh token
// only once, so new tokens go to the vault first, under the name that the record
// has already: after a crash the next refresher finds them, and only announces them.
func (s *Store) refresh(ctx context.Context, org, address string) error {
	due, err := s.read(ctx, org, address)
	if err != nil || due.GetValueId() == "" {
		return err
	}
	return s.holding(ctx, org, due.GetValueId(), func() error {
		e, err := s.read(ctx, org, address)
		if err != nil || e.stored != due.stored {
			return err
		}
		next, err := s.renew(ctx, e)
		if err != nil {
			return err
		}
		txn := s.replace(e, e.SecretRecord)
		if !next.IsZero() {
			schedule(txn, refreshChore+address, next)
		}
		return txn.Commit(context.WithoutCancel(ctx))
	})
}

// renew brings the vault and e's record up to date, and says when to come back, if ever.
func (s *Store) renew(ctx context.Context, e entry) (next time.Time, err error) {
	secret := e.GetSecret()
	if end := secret.GetExpireTime(); end != nil && end.AsTime().Before(time.Now()) {
		return next, nil
	}
	value := &credentialsv1.SecretValue{}
	if err := s.getValue(ctx, e.org, e.GetValueId(), value); err != nil {
		return next, err
	}
	due := value.GetOauth().GetRefreshTime()
	if due == nil { // it was replaced after its chore was picked up
		return next, nil
	}
	if overdue := time.Since(due.AsTime()); overdue >= 0 {
		renewed, err := s.providers.Refresh(context.WithoutCancel(ctx), value.GetOauth())
		if err != nil {
			secret.Problem = status.Convert(err).Message()
			if status.Code(err) == codes.PermissionDenied {
				return next, nil
			}
			return time.Now().Add(min(max(overdue, minRefreshWait), maxRefreshWait)), nil
		}
		if _, err := checkValue(secret, renewed.GetValue()); err != nil {
			slog.Warn("a provider's access token cannot be used", "organisation", e.org, "secret", e.address, "error", err)
			renewed.Value = value.GetValue()
		}
		if value = renewed; !s.save(ctx, e, value) {
			return next, errors.New("the service stopped before the vault took the new tokens")
		}
	}
	e.Refreshes++
	secret.Problem = ""
	return value.GetOauth().GetRefreshTime().AsTime(), nil
}

// save writes tokens that exist nowhere else, for as long as the service runs.
func (s *Store) save(ctx context.Context, e entry, value *credentialsv1.SecretValue) bool {
	for wait := choresEvery; ; wait = min(2*wait, failedChoreWait) {
		err := s.putValue(context.WithoutCancel(ctx), e.org, e.GetValueId(), value)
		if err == nil {
			return true
		}
		slog.Warn("new OAuth tokens wait for the vault: do not stop this service", "error", err)
		if rpc.Sleep(ctx, wait) != nil {
			return false
		}
	}
}
