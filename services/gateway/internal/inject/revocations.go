package inject

import (
	"context"
	"slices"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/retry"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// watchRevocations drops revoked secrets while the main watch is down, until ctx ends. The main watch
// cannot start during a vault outage, but this one asks for no values and so needs no vault.
func (s *Session) watchRevocations(ctx context.Context, names []string) {
	request := &credentialsv1.WatchGrantsRequest{Subject: s.subject, Names: names, WithoutValues: true}
	_ = retry.Do(ctx, watchBackoff, func(func()) bool {
		stream, err := s.clients.Grants.WatchGrants(ctx, request, grpc.WaitForReady(true))
		for err == nil {
			var response *credentialsv1.WatchGrantsResponse
			if response, err = stream.Recv(); err == nil && s.keepOnly(ctx, response.GetGrants()) {
				s.notifyChanged()
			}
		}
		return true
	})
}

// keepOnly drops the grants that are not in remaining, and reports whether it dropped any.
func (s *Session) keepOnly(ctx context.Context, remaining []*credentialsv1.Grant) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := slices.DeleteFunc(slices.Clone(s.state.grants), func(g *grant) bool {
		return !slices.ContainsFunc(remaining, func(r *credentialsv1.Grant) bool { return (&grant{Secret: r.GetSecret()}).id() == g.id() })
	})
	if ctx.Err() != nil || len(kept) == len(s.state.grants) {
		return false
	}
	s.replace(&grantState{grants: kept, known: true})
	return true
}
