package nodeapi

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/rpc"
)

// enrolmentTimeout is how long a known node's report waits for the record of its enrolment.
const enrolmentTimeout = time.Second

// acceptedReport describes the last report of a node that passed the enrolment check.
type acceptedReport struct {
	enrolment string
	time      time.Time
}

// checkEnrolment refuses a caller whose node is no longer in the fleet.
func (b *Backend) checkEnrolment(ctx context.Context, caller mtls.Identity) error {
	member, err := b.Store.Nodes.Member(ctx, caller.Node)
	if err == nil && (member == nil || member.GetEnrolment() != caller.Enrolment) {
		return status.Errorf(codes.PermissionDenied, "node %s was removed from the fleet, or another has taken its id: join again with a token", caller.Node)
	}
	return err
}

// checkReportEnrolment is checkEnrolment for a report. While the Redis shard with the enrolments
// is unreachable, it accepts a node that has been reporting without a break, so that the node
// keeps its lease.
func (b *Backend) checkReportEnrolment(ctx context.Context, caller mtls.Identity) (confirmed bool, _ error) {
	found, _ := b.acceptedReports.Load(caller.Node)
	last, _ := found.(acceptedReport)
	known := last.enrolment == caller.Enrolment && time.Since(last.time) < b.Fleet.Lease()
	if known {
		var cancel context.CancelFunc
		ctx, cancel = rpc.WithStepTimeout(ctx, enrolmentTimeout)
		defer cancel()
	}
	err := b.checkEnrolment(ctx, caller)
	if code := status.Code(err); err != nil && (!known || (code != codes.Unavailable && code != codes.DeadlineExceeded)) {
		b.acceptedReports.CompareAndDelete(caller.Node, last)
		return false, err
	}
	b.acceptedReports.Store(caller.Node, acceptedReport{caller.Enrolment, time.Now()})
	return err == nil, nil
}
