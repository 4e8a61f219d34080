package secrets

import (
	"context"
	"log/slog"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

const (
	// A failed refresh waits as long again as it is overdue, within these.
	minRefreshWait = time.Second
	maxRefreshWait = 10 * time.Minute
)

// refresh renews a secret's OAuth tokens. A provider may accept a refresh token
// only once, so new tokens are saved first, under the name that the record has
// already: after a crash the next refresher finds them, and only announces them.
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
		next, inVault, err := s.renew(ctx, e)
		if err != nil {
			return err
		}
		txn := s.replace(e, e.SecretRecord)
		if soon := time.Now().Add(failedChoreWait); inVault {
			txn.Do("HDEL", txn.Key(unsavedKey), e.GetValueId())
		} else if next.IsZero() || soon.Before(next) {
			next = soon
		}
		if !next.IsZero() {
			schedule(txn, refreshChore+address, next)
		}
		return txn.Commit(context.WithoutCancel(ctx))
	})
}

// renew brings the tokens and e's record up to date. It says when to come back, if ever,
// and whether the vault has the newest tokens.
func (s *Store) renew(ctx context.Context, e entry) (next time.Time, inVault bool, err error) {
	secret := e.GetSecret()
	if end := secret.GetExpireTime(); end != nil && end.AsTime().Before(time.Now()) {
		return next, true, nil
	}
	value, inVault, err := s.newest(ctx, e.org, e.GetValueId())
	if err != nil {
		return next, false, err
	}
	if !inVault {
		inVault = s.putValue(context.WithoutCancel(ctx), e.org, e.GetValueId(), value) == nil
	}
	due := value.GetOauth().GetRefreshTime()
	if due == nil { // it was replaced after its chore was picked up
		return next, inVault, nil
	}
	if overdue := time.Since(due.AsTime()); overdue >= 0 {
		// The key comes first: once the token is spent, its successor must be saved at once.
		box, err := s.box(ctx, e.org)
		if err != nil {
			return next, false, err
		}
		renewed, err := s.providers.Refresh(context.WithoutCancel(ctx), value.GetOauth())
		if err != nil {
			secret.Problem = status.Convert(err).Message()
			if status.Code(err) == codes.PermissionDenied {
				return next, inVault, nil
			}
			return time.Now().Add(min(max(overdue, minRefreshWait), maxRefreshWait)), inVault, nil
		}
		value = usable(e, value, renewed)
		if inVault, err = s.save(ctx, e, box, value); err != nil {
			return next, false, err
		}
	}
	e.Refreshes++
	secret.Problem = ""
	return value.GetOauth().GetRefreshTime().AsTime(), inVault, nil
}

// usable is renewed, but with the old access token if the new one cannot be put in a request.
func usable(e entry, old, renewed *credentialsv1.SecretValue) *credentialsv1.SecretValue {
	if _, err := checkValue(e.GetSecret(), renewed.GetValue()); err != nil {
		slog.Warn("a provider's access token cannot be used", "organisation", e.org, "secret", e.address, "error", err)
		renewed.Value = old.GetValue()
	}
	return renewed
}
