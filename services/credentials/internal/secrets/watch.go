package secrets

import (
	"context"
	"log/slog"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/database"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Watch sends a session's grants now and after each change to them. It ends
// with an error as soon as it cannot tell what they are.
func (s *Store) Watch(ctx context.Context, req *credentialsv1.WatchGrantsRequest, send func(*credentialsv1.WatchGrantsResponse) error) error {
	org, addresses := req.GetSubject().GetOrganisation(), candidates(req)
	changes := s.follow(org)
	defer s.unfollow(org, changes)

	var sent []entry
	// Holding on to values lets a revocation through while the vault is away.
	values := map[string][]byte{}
	for first := true; ; first = false {
		changed := changes.next()
		entries, err := s.readAll(ctx, org, addresses)
		if err != nil {
			return err
		}
		entries = slices.CompactFunc(entries, func(a, b entry) bool { return a.GetSecret().GetName() == b.GetSecret().GetName() })
		if first || !slices.EqualFunc(entries, sent, func(a, b entry) bool { return a.stored == b.stored }) {
			if !req.GetWithoutValues() {
				if values, err = s.values(ctx, entries, values); err != nil {
					return err
				}
			}
			response := &credentialsv1.WatchGrantsResponse{}
			for _, e := range entries {
				if value, ok := values[e.edition()]; ok || req.GetWithoutValues() {
					response.Grants = append(response.Grants, &credentialsv1.Grant{Secret: e.GetSecret(), Value: value})
				}
			}
			if err := send(response); err != nil {
				return err
			}
			sent = entries
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
	}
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

// values returns the entries' values by edition, reading those that are not known.
func (s *Store) values(ctx context.Context, entries []entry, known map[string][]byte) (map[string][]byte, error) {
	values := map[string][]byte{}
	for _, e := range entries {
		value, ok := known[e.edition()]
		if !ok {
			var err error
			if value, err = s.value(ctx, e); status.Code(err) == codes.NotFound {
				// If it was replaced just now, the next round brings the new one.
				slog.Warn("a secret's value is not in the vault: set it again, or see credentials.previous_vault", "organisation", e.org, "secret", e.address)
				continue
			} else if err != nil {
				return nil, err
			}
		}
		values[e.edition()] = value
	}
	return values, nil
}

// follow returns the feed of an organisation's changes. All its sessions share
// one, so that while nothing changes they cost Redis no more than one does.
func (s *Store) follow(org string) *feed {
	s.feedsMu.Lock()
	defer s.feedsMu.Unlock()
	f := s.feeds[org]
	if f == nil {
		f = startFeed(s.db, database.OrgKey(org, revisionKey))
		s.feeds[org] = f
	}
	f.followers++
	return f
}

func (s *Store) unfollow(org string, f *feed) {
	s.feedsMu.Lock()
	defer s.feedsMu.Unlock()
	if f.followers--; f.followers == 0 {
		f.stop()
		delete(s.feeds, org)
	}
}
