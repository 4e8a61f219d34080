package server

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const leaseCheckEvery = 200 * time.Millisecond

// lease is how long the node's sandboxes may run. A node cannot tell whether the
// schedulers are down or are giving its sessions to others, so at the end it freezes
// them, which loses nothing either way.
type lease struct {
	mu sync.Mutex
	// These are the uptimes of the report since which it has had no break, and of its end.
	since, end time.Duration
}

// uptime, unlike Go's clock, counts the time that the host has slept.
func uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // Linux has had it since 2.6.39.
	return time.Duration(now.Nano())
}

// heldSince reports whether the lease is held, and has been since an uptime.
func (l *lease) heldSince(then time.Duration) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.since <= then && uptime() < l.end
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
	if uptime() >= l.end {
		l.since = sent
	}
	l.end = sent + answer.GetLease().AsDuration()
	for _, one := range reported {
		if ref := one.Status().GetRef(); owned[key{ref.GetSessionId(), ref.GetGeneration()}] && uptime() < l.end {
			one.Unfence()
		} else {
			one.Fence()
		}
	}
}

// askedAt is an uptime no later than when a scheduler sent a start. A cut link can hold one
// up until the session runs elsewhere, and deliver it under a new lease.
func askedAt(req *nodev1.StartSandboxRequest) time.Duration {
	if req.GetNodeUptime() == nil {
		return uptime()
	}
	// The host may have booted since.
	return min(req.GetNodeUptime().AsDuration(), uptime())
}

func (s *Server) checkLease(since time.Duration) error {
	if s.host.Leased && !s.lease.heldSince(since) {
		return status.Error(codes.Unavailable, "the node has not heard from a scheduler lately")
	}
	return nil
}

// GuardLease freezes every sandbox while the lease has lapsed, until ctx ends.
func (s *Server) GuardLease(ctx context.Context) {
	for rpc.Sleep(ctx, leaseCheckEvery) == nil {
		s.lease.mu.Lock()
		if uptime() >= s.lease.end {
			for _, one := range s.roster.all() {
				one.Fence()
			}
		}
		s.lease.mu.Unlock()
	}
}
