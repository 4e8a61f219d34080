package nodeapi

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
)

// enrolmentWait is how long a known node's report waits for the record of its enrolment.
const enrolmentWait = time.Second

// admitted is a node's last report that was let in.
type admitted struct {
	enrolment string
	time      time.Time
}

// checkEnrolment refuses a caller whose node is no longer in the fleet.
func (b *Backend) checkEnrolment(ctx context.Context, caller mtls.Identity) error {
	member, err := b.Store.Member(ctx, caller.Node)
	if err == nil && (member == nil || member.GetEnrolment() != caller.Enrolment) {
		return status.Errorf(codes.PermissionDenied, "node %s was removed from the fleet, or another has taken its id: join again with a token", caller.Node)
	}
	return err
}

// checkReporter is checkEnrolment for a report. While the Redis shard with the enrolments is
// unreachable, a node that has reported without a break may go on, so that it keeps its lease.
func (b *Backend) checkReporter(ctx context.Context, caller mtls.Identity) (confirmed bool, _ error) {
	found, _ := b.reporters.Load(caller.Node)
	last, _ := found.(admitted)
	known := last.enrolment == caller.Enrolment && time.Since(last.time) < b.Fleet.Lease()
	if known {
		var cancel context.CancelFunc
		ctx, cancel = rpc.Portion(ctx, enrolmentWait)
		defer cancel()
	}
	err := b.checkEnrolment(ctx, caller)
	if code := status.Code(err); err != nil && (!known || (code != codes.Unavailable && code != codes.DeadlineExceeded)) {
		b.reporters.CompareAndDelete(caller.Node, last)
		return false, err
	}
	b.reporters.Store(caller.Node, admitted{caller.Enrolment, time.Now()})
	return err == nil, nil
}
