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

// slowVault is the longest that a revocation waits behind the read of another value.
const slowVault = 250 * time.Millisecond

// Watch sends a session's grants now and after each change to them. It ends
// with an error as soon as it cannot tell what they are.
func (s *Store) Watch(ctx context.Context, req *credentialsv1.WatchGrantsRequest, send func(*credentialsv1.WatchGrantsResponse) error) error {
	org, addresses := req.GetSubject().GetOrganisation(), candidates(req)
	changes := s.follow(org)
	defer s.unfollow(org, changes)

	var sent []grant
	for started := false; ; {
		changed := changes.next()
		entries, err := s.readAll(ctx, org, addresses)
		if err != nil {
			return err
		}
		grants, settled, err := s.resolve(ctx, entries, sent, req.GetWithoutValues())
		if err != nil {
			return err
		}
		if settled && !started || !slices.EqualFunc(grants, sent, func(a, b grant) bool { return a.stored == b.stored }) {
			response := &credentialsv1.WatchGrantsResponse{}
			for _, g := range grants {
				response.Grants = append(response.Grants, &credentialsv1.Grant{Secret: g.GetSecret(), Value: g.value})
			}
			if err := send(response); err != nil {
				return err
			}
			sent, started = grants, true
		}
		if settled {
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

// resolve gives the nearest entry of each name its value, and asks the vault only
// for those that were not sent. If the vault is slow the result is not settled: it
// is what was sent, less what has been revoked.
func (s *Store) resolve(ctx context.Context, entries []entry, sent []grant, withoutValues bool) (grants []grant, settled bool, err error) {
	unsettled := slices.DeleteFunc(slices.Clone(sent), func(g grant) bool {
		return !slices.ContainsFunc(entries, func(e entry) bool { return e.address == g.address })
	})
	waiting, cancel := context.WithTimeout(ctx, slowVault)
	defer cancel()
	for _, e := range slices.CompactFunc(entries, func(a, b entry) bool { return a.GetSecret().GetName() == b.GetSecret().GetName() }) {
		var value []byte
		if i := slices.IndexFunc(sent, func(g grant) bool { return g.edition() == e.edition() }); i >= 0 {
			value = sent[i].value
		} else if !withoutValues {
			value, err = s.value(waiting, e)
		}
		switch {
		case err == nil:
			grants = append(grants, grant{e, value})
		case waiting.Err() != nil:
			return unsettled, false, nil
		case status.Code(err) != codes.NotFound:
			return nil, false, err
		default:
			var now entry
			if now, err = s.read(ctx, e.org, e.address); err != nil || now.stored != e.stored {
				return unsettled, false, err
			}
			slog.Warn("a secret's value is not in the vault: set it again, or see credentials.previous_vault", "organisation", e.org, "secret", e.address)
		}
	}
	return grants, true, nil
}
