package heartbeat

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

const leaseCheckInterval = 200 * time.Millisecond

// Lease is a fleet node's permission to start sandboxes. Each answered report renews it. All
// its times are host uptimes.
//
// Each sandbox also has a lease of its own, because the schedulers may be able to read the
// records of only some sessions. When a sandbox's lease expires, the node cannot tell whether
// the schedulers are down or are moving the session to another node. It fences the sandbox,
// which loses nothing in either case.
type Lease struct {
	mu sync.Mutex
	// The lease has been held without a gap from the report sent at start, and lasts until end.
	start, end time.Duration
}

// RequestTime returns an uptime no later than the moment a scheduler sent req. A network
// partition can delay a start until the session runs elsewhere, and then deliver it under a
// new lease.
func RequestTime(req *nodev1.StartSandboxRequest) time.Duration {
	// The uptime in the request is in the future if the host has rebooted since.
	return min(req.GetNodeUptime().AsDuration(), uptime.Now())
}

// CheckHeldSince fails unless the node has held the lease continuously since an uptime.
func (l *Lease) CheckHeldSince(since time.Duration) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if since < l.start || uptime.Now() >= l.end {
		return status.Error(codes.Unavailable, "the node has not heard from a scheduler lately")
	}
	return nil
}

// Grant gives a new sandbox the node's lease, until a report renews the sandbox's own.
func (l *Lease) Grant(sb *sandbox.Sandbox) {
	l.mu.Lock()
	defer l.mu.Unlock()
	sb.RenewLease(l.end)
}

// Renew applies the response to a report that listed some sandboxes and was sent at an
// uptime. It renews the sandboxes that the node still owns, and fences the others.
func (l *Lease) Renew(sent time.Duration, reported []*sandbox.Sandbox, response *nodev1.ReportResponse) {
	type key struct {
		session    string
		generation uint64
	}
	owned := map[key]bool{}
	for _, ref := range response.GetOwned() {
		owned[key{ref.GetSessionId(), ref.GetGeneration()}] = true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	// If the scheduler could not record the report, it renews only the sandboxes that it lists.
	recorded := response.GetOwnedLease() == nil
	end := sent + cmp.Or(response.GetOwnedLease(), response.GetLease()).AsDuration()
	if recorded {
		if uptime.Now() >= l.end {
			l.start = sent
		}
		l.end = end
	}
	for _, sb := range reported {
		switch ref := sb.Ref(); {
		case owned[key{ref.GetSessionId(), ref.GetGeneration()}] && uptime.Now() < end:
			sb.RenewLease(end)
			sb.Unfence()
		case recorded && !slices.Contains(response.GetUnreachableOrganisations(), ref.GetOrganisation()):
			sb.Fence()
		}
	}
}

// FenceExpired fences each sandbox whose lease expires, until ctx ends.
func (l *Lease) FenceExpired(ctx context.Context, sandboxes func() []*sandbox.Sandbox) {
	for rpc.Sleep(ctx, leaseCheckInterval) == nil {
		// The lock keeps a renewal from landing between the check and the fence.
		l.mu.Lock()
		for _, sb := range sandboxes() {
			if sb.LeaseExpired() {
				sb.Fence()
			}
		}
		l.mu.Unlock()
	}
}
