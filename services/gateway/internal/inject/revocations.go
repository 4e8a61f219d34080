package inject

import (
	"context"
	"slices"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/rpc"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
)

// watchRevocations drops the secrets that are revoked while the watch of their values is down,
// until ctx ends. That watch cannot begin while the vault is away, and this one needs no vault.
func (s *Session) watchRevocations(ctx context.Context, names []string) {
	request := &credentialsv1.WatchGrantsRequest{Subject: s.subject, Names: names, WithoutValues: true}
	for pause := minRetry; rpc.Sleep(ctx, pause) == nil; pause = min(2*pause, maxRetry) {
		stream, err := s.clients.Grants.WatchGrants(ctx, request, grpc.WaitForReady(true))
		for err == nil {
			var answer *credentialsv1.WatchGrantsResponse
			if answer, err = stream.Recv(); err == nil && s.keepOnly(ctx, answer.GetGrants()) {
				s.announce()
			}
		}
	}
}

// keepOnly drops the grants that are not among remaining, and reports whether there were any.
func (s *Session) keepOnly(ctx context.Context, remaining []*credentialsv1.Grant) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := slices.DeleteFunc(slices.Clone(s.view.grants), func(g *grant) bool {
		return !slices.ContainsFunc(remaining, func(r *credentialsv1.Grant) bool { return (&grant{Secret: r.GetSecret()}).id() == g.id() })
	})
	if ctx.Err() != nil || len(kept) == len(s.view.grants) {
		return false
	}
	s.replace(&view{grants: kept, known: true})
	return true
}
