package server

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/uptime"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const leaseCheckEvery = 200 * time.Millisecond

// lease is how long the node may start sandboxes. Each sandbox has a lease of its own, since
// the schedulers may be able to read the records of only some. A node cannot tell whether the
// schedulers are down or are giving its sessions to others, so at the end of a sandbox's
// lease it freezes it, which loses nothing either way.
type lease struct {
	mu sync.Mutex
	// These are the uptimes of the report since which it has had no break, and of its end.
	since, end time.Duration
}

// heldSince reports whether the lease is held, and has been since an uptime.
func (l *lease) heldSince(then time.Duration) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.since <= then && uptime.Now() < l.end
}

// grant gives a new sandbox the node's lease, until a report renews its own.
func (l *lease) grant(one *sandbox.Sandbox) {
	l.mu.Lock()
	defer l.mu.Unlock()
	one.Renew(l.end)
}

// renew takes in the answer to a report of some sandboxes, which was sent at an uptime.
func (l *lease) renew(sent time.Duration, reported []*sandbox.Sandbox, answer *nodev1.ReportResponse) {
	type key struct {
		session    string
		generation uint64
	}
	owned := map[key]bool{}
	for _, ref := range answer.GetOwned() {
		owned[key{ref.GetSessionId(), ref.GetGeneration()}] = true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	recorded, end := answer.GetOwnedLease() == nil, sent+cmp.Or(answer.GetOwnedLease(), answer.GetLease()).AsDuration()
	if recorded {
		if uptime.Now() >= l.end {
			l.since = sent
		}
		l.end = end
	}
	for _, one := range reported {
		switch ref := one.Status().GetRef(); {
		case owned[key{ref.GetSessionId(), ref.GetGeneration()}] && uptime.Now() < end:
			one.Renew(end)
			one.Unfence()
		case recorded && !slices.Contains(answer.GetUnreachableOrganisations(), ref.GetOrganisation()):
			one.Fence()
		}
	}
}

// askedAt is an uptime no later than when a scheduler sent a start. A cut link can hold one
// up until the session runs elsewhere, and deliver it under a new lease.
func askedAt(req *nodev1.StartSandboxRequest) time.Duration {
	if req.GetNodeUptime() == nil {
		return uptime.Now()
	}
	// The host may have booted since.
	return min(req.GetNodeUptime().AsDuration(), uptime.Now())
}

func (s *Server) checkLease(since time.Duration) error {
	if s.host.Leased && !s.lease.heldSince(since) {
		return status.Error(codes.Unavailable, "the node has not heard from a scheduler lately")
	}
	return nil
}

// GuardLease freezes each sandbox whose lease has lapsed, until ctx ends.
func (s *Server) GuardLease(ctx context.Context) {
	for rpc.Sleep(ctx, leaseCheckEvery) == nil {
		s.lease.mu.Lock()
		for _, one := range s.roster.all() {
			if one.LeaseExpired() {
				one.Fence()
			}
		}
		s.lease.mu.Unlock()
	}
}
