package server

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/fake"
)

var (
	longLease = durationpb.New(time.Hour)
	// lapsedLease has expired by the time its response arrives.
	lapsedLease = durationpb.New(time.Nanosecond)
)

// fleetNode is a node whose reports the test answers one by one.
type fleetNode struct {
	*node
	// pending is the report that the node is waiting to have answered.
	pending pendingReport
	// uptime is from the last report that was answered.
	uptime *durationpb.Duration
}

func newFleetNode(t *testing.T) *fleetNode {
	n := &fleetNode{node: startNode(t, true)}
	n.scheduler.stopped = t.Context().Done()
	n.background(n.server.Reporter.Run)
	n.background(func(ctx context.Context) { n.server.Lease.FenceExpired(ctx, n.server.Registry.All) })
	n.pending = <-n.scheduler.reports
	return n
}

// answer answers the pending report, and returns once the node has applied the response.
func (n *fleetNode) answer(response *nodev1.ReportResponse) {
	n.uptime = n.pending.request.GetStatus().GetUptime()
	n.pending.response <- response
	n.server.Host.RequestReport()
	n.pending = <-n.scheduler.reports
}

// request is a start from a scheduler that has seen the last answered report.
func (n *fleetNode) request(ref *nodev1.SandboxRef) *nodev1.StartSandboxRequest {
	req := startRequest(ref)
	req.NodeUptime = n.uptime
	return req
}

// run starts sandboxes, and returns once the pending report lists them.
func (n *fleetNode) run(refs ...*nodev1.SandboxRef) {
	n.answer(&nodev1.ReportResponse{Lease: longLease})
	for _, ref := range refs {
		require.NoError(n.t, n.startWith(n.request(ref)))
	}
	n.answer(&nodev1.ReportResponse{Lease: longLease})
	require.Len(n.t, n.pending.request.GetSandboxes(), len(refs))
}

func (n *fleetNode) fenced(ref *nodev1.SandboxRef) bool {
	return rpc.IsNotDelivered(n.write(ref, "text"))
}

func TestStartNeedsTheLease(t *testing.T) {
	n := newFleetNode(t)
	requireCode(t, codes.Unavailable, n.startWith(n.request(ref("a", 1))))
	n.answer(&nodev1.ReportResponse{Lease: lapsedLease})
	requireCode(t, codes.Unavailable, n.startWith(n.request(ref("a", 1))))
	n.answer(&nodev1.ReportResponse{OwnedLease: longLease})
	requireCode(t, codes.Unavailable, n.startWith(n.request(ref("a", 1))))
	assert.Zero(t, n.Started())

	n.answer(&nodev1.ReportResponse{Lease: longLease})
	assert.NoError(t, n.startWith(n.request(ref("a", 1))))
}

func TestStartDelayedByAPartitionIsRefusedUnderTheNextLease(t *testing.T) {
	n := newFleetNode(t)
	n.answer(&nodev1.ReportResponse{Lease: lapsedLease})
	delayed := n.request(ref("a", 1))
	n.answer(&nodev1.ReportResponse{Lease: longLease})
	timely := n.request(ref("b", 1))
	n.answer(&nodev1.ReportResponse{Lease: longLease})

	assert.ErrorContains(t, n.startWith(delayed), "has not heard from a scheduler")
	assert.ErrorContains(t, n.start(ref("a", 1)), "has not heard from a scheduler", "a start with no uptime")
	assert.NoError(t, n.startWith(timely))
}

func TestStartIsDiscardedIfTheLeaseLapsesDuringItsLaunch(t *testing.T) {
	n := newFleetNode(t)
	n.answer(&nodev1.ReportResponse{Lease: longLease})
	launch, req := n.Block(fake.Start), n.request(ref("a", 1))
	start := fake.Go(func() error { return n.startWith(req) })
	launch.Wait()
	n.answer(&nodev1.ReportResponse{Lease: lapsedLease})
	n.answer(&nodev1.ReportResponse{Lease: longLease})
	launch.Release()
	requireCode(t, codes.Unavailable, start())
	assert.Empty(t, n.Resources())
}

func TestSandboxIsFencedUntilASchedulerConfirmsIt(t *testing.T) {
	n := newFleetNode(t)
	a, b := ref("a", 1), ref("b", 1)
	n.run(a, b)
	n.answer(&nodev1.ReportResponse{Lease: longLease, Owned: []*nodev1.SandboxRef{a, ref("b", 2)}})
	assert.False(t, n.fenced(a))
	assert.True(t, n.fenced(b))

	n.answer(&nodev1.ReportResponse{Lease: longLease, Owned: []*nodev1.SandboxRef{a, b}})
	fake.Eventually(t, "the sandbox takes calls", func() bool { return n.write(b, "text") == nil })
}

func TestSandboxKeepsItsLeaseIfItsRecordCannotBeRead(t *testing.T) {
	n := newFleetNode(t)
	a := ref("a", 1)
	n.run(a)
	n.answer(&nodev1.ReportResponse{Lease: longLease, UnreachableOrganisations: []string{a.GetOrganisation()}})
	assert.False(t, n.fenced(a))
	n.answer(&nodev1.ReportResponse{OwnedLease: longLease})
	assert.False(t, n.fenced(a))
}

func TestSandboxIsFencedWhenReportsGoUnanswered(t *testing.T) {
	n := newFleetNode(t)
	a := ref("a", 1)
	n.run(a)
	n.answer(&nodev1.ReportResponse{Lease: durationpb.New(300 * time.Millisecond), Owned: []*nodev1.SandboxRef{a}})
	fake.Eventually(t, "the guest is frozen", n.LastGuest().Frozen)
	assert.True(t, n.fenced(a))

	n.answer(&nodev1.ReportResponse{Lease: lapsedLease, Owned: []*nodev1.SandboxRef{a}})
	assert.True(t, n.fenced(a), "a response that arrives after its own lease must not unfence")
}

func TestChallengeIsEchoedAndGrantsNoLease(t *testing.T) {
	n := newFleetNode(t)
	n.answer(&nodev1.ReportResponse{Lease: longLease, Challenge: &timestamppb.Timestamp{Seconds: 42}})
	assert.EqualValues(t, 42, n.pending.request.GetChallenge().GetSeconds())
	requireCode(t, codes.Unavailable, n.startWith(n.request(ref("a", 1))))
}
