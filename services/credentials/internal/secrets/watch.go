package secrets

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// slowVaultTimeout limits how long a revocation is delayed by the read of another secret's value.
const slowVaultTimeout = 250 * time.Millisecond

// Watch sends a session's grants now and after each change. It fails as soon as it cannot read them, so
// that the gateway stops injecting.
func (s *Store) Watch(ctx context.Context, req *credentialsv1.WatchGrantsRequest, send func(*credentialsv1.WatchGrantsResponse) error) error {
	org, addresses := req.GetSubject().GetOrganisation(), candidates(req)
	changes := s.subscribe(org)
	defer s.unsubscribe(org, changes)

	var sent []grant
	for started := false; ; {
		changed := changes.next()
		entries, err := s.readAll(ctx, org, addresses)
		if err != nil {
			return err
		}
		grants, complete, err := s.resolve(ctx, entries, sent, req.GetWithoutValues())
		if err != nil {
			return err
		}
		if complete && !started || !slices.EqualFunc(grants, sent, func(a, b grant) bool { return a.stored == b.stored }) {
			response := &credentialsv1.WatchGrantsResponse{}
			for _, g := range grants {
				response.Grants = append(response.Grants, &credentialsv1.Grant{Secret: g.GetSecret(), Value: g.value})
			}
			if err := send(response); err != nil {
				return err
			}
			sent, started = grants, true
		}
		if complete {
			select {
			case <-changed:
			case <-ctx.Done():
				return status.FromContextError(ctx.Err()).Err()
			}
		}
	}
}

type grant struct {
	entry
	value []byte
}

// candidates lists the addresses that may hold a session's secrets: name by
// name, the nearest scope first.
func candidates(req *credentialsv1.WatchGrantsRequest) (addresses []string) {
	subject := req.GetSubject()
	var scopes []*coppicev1.Scope
	for _, id := range append([]string{subject.GetSessionId()}, append(slices.Clone(subject.GetAncestors()), subject.GetLineageId())...) {
		scopes = append(scopes, &coppicev1.Scope{Within: &coppicev1.Scope_Session{Session: id}})
	}
	scopes = append(scopes,
		&coppicev1.Scope{Within: &coppicev1.Scope_User{User: subject.GetUser()}},
		&coppicev1.Scope{Within: &coppicev1.Scope_Project{Project: subject.GetProject()}},
		nil)
	for _, name := range slices.Compact(slices.Sorted(slices.Values(req.GetNames()))) {
		for _, scope := range scopes {
			addresses = append(addresses, address(name, scope))
		}
	}
	return addresses
}

// resolve picks the entry of the nearest scope for each name, and reads the values that have not been sent
// yet. If the vault is slow, the result is not complete: it is the grants that were sent before, without
// those that have been revoked.
func (s *Store) resolve(ctx context.Context, entries []entry, sent []grant, withoutValues bool) (grants []grant, complete bool, err error) {
	partial := slices.DeleteFunc(slices.Clone(sent), func(g grant) bool {
		return !slices.ContainsFunc(entries, func(e entry) bool { return e.address == g.address })
	})
	waiting, cancel := context.WithTimeout(ctx, slowVaultTimeout)
	defer cancel()
	for _, e := range slices.CompactFunc(entries, func(a, b entry) bool { return a.GetSecret().GetName() == b.GetSecret().GetName() }) {
		var value []byte
		if i := slices.IndexFunc(sent, func(g grant) bool { return g.valueVersion() == e.valueVersion() }); i >= 0 {
			value = sent[i].value
		} else if !withoutValues {
			value, err = s.value(waiting, e)
		}
		switch {
		case err == nil:
			grants = append(grants, grant{e, value})
		case waiting.Err() != nil:
			return partial, false, nil
		case status.Code(err) != codes.NotFound:
			return nil, false, err
		default:
			var now entry
			if now, err = s.read(ctx, e.org, e.address); err != nil || now.stored != e.stored {
				return partial, false, err
			}
			slog.Warn("a secret's value is not in the vault: set it again, or see credentials.previous_vault", "organisation", e.org, "secret", e.address)
		}
	}
	return grants, true, nil
}
