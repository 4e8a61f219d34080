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
	// A failed refresh is delayed by as long as it is overdue, within these bounds.
	minRefreshDelay = time.Second
	maxRefreshDelay = 10 * time.Minute
)

// refresh renews a secret's OAuth tokens. A provider may accept a refresh token only once, so the new
// tokens are saved first, under the value's existing name. After a crash, the next refresh finds them
// there and only has to update the record.
func (s *Store) refresh(ctx context.Context, org, address string) error {
	due, err := s.read(ctx, org, address)
	if err != nil || due.GetValueId() == "" {
		return err
	}
	return s.withValueLock(ctx, org, due.GetValueId(), func() error {
		e, err := s.read(ctx, org, address)
		if err != nil || e.stored != due.stored {
			return err
		}
		next, inVault, err := s.renew(ctx, e)
		if err != nil {
			return err
		}
		txn := s.replace(e, e.SecretRecord)
		if soon := time.Now().Add(failedJobDelay); inVault {
			txn.Do("HDEL", txn.Key(unsavedKey), e.GetValueId())
		} else if next.IsZero() || soon.Before(next) {
			next = soon
		}
		if !next.IsZero() {
			s.schedule(txn, refreshJob+address, next)
		}
		return txn.Commit(context.WithoutCancel(ctx))
	})
}

// renew refreshes the tokens if they are due, and updates e's record. It returns the time of the next
// refresh, if any, and whether the vault has the newest tokens.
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
	if due == nil { // The secret was replaced after the job was listed.
		return next, inVault, nil
	}
	if overdue := time.Since(due.AsTime()); overdue >= 0 {
		// Get the key first, because once the refresh token is spent, the new one must be saved without
		// delay.
		aead, err := s.valueCipher(ctx, e.org)
		if err != nil {
			return next, false, err
		}
		renewed, err := s.providers.Refresh(context.WithoutCancel(ctx), value.GetOauth())
		if err != nil {
			secret.Problem = status.Convert(err).Message()
			if status.Code(err) == codes.PermissionDenied {
				return next, inVault, nil
			}
			return time.Now().Add(min(max(overdue, minRefreshDelay), maxRefreshDelay)), inVault, nil
		}
		value = withValidToken(e, value, renewed)
		if inVault, err = s.save(ctx, e, aead, value); err != nil {
			return next, false, err
		}
	}
	e.Refreshes++
	secret.Problem = ""
	return value.GetOauth().GetRefreshTime().AsTime(), inVault, nil
}

// withValidToken returns renewed, with the old access token if the new one cannot be put in a request.
func withValidToken(e entry, old, renewed *credentialsv1.SecretValue) *credentialsv1.SecretValue {
	if _, err := checkValue(e.GetSecret(), renewed.GetValue()); err != nil {
		slog.Warn("a provider's access token cannot be used", "organisation", e.org, "secret", e.address, "error", err)
		renewed.Value = old.GetValue()
	}
	return renewed
}
