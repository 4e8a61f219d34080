// Package reconcile does what no caller is waiting for. It compares each node's reports with the
// records, recovers crashed sessions, puts idle ones to sleep and enforces deadlines. Every scheduler
// does this: all writes are compare-and-set, so only one of them makes each change.
package reconcile

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/templatename"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/drain"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/state"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/templates"
)

// Each part of a report has a time limit, so that an unreachable Redis shard or a slow repair costs
// only the affected sandboxes their lease.
const (
	recordTimeout  = 3 * time.Second
	readTimeout    = time.Second
	compareTimeout = 2 * time.Second
	// A report waits repairWait for its repairs, which then go on for up to repairTimeout.
	repairWait    = time.Second
	repairTimeout = time.Minute
)

// Reconciler brings the records and the nodes into agreement.
type Reconciler struct {
	Store     *store.Store
	Fleet     *fleet.Fleet
	Jobs      *background.Jobs
	Runner    *lifecycle.Runner
	Sessions  *sessions.Manager
	Templates *templates.Manager
	Snapshots *snapshots.Manager
	Policies  *policies.Manager
	Drainer   *drain.Drainer
	Settings  config.Scheduler
	// StartTime is when this scheduler started.
	StartTime time.Time
	// CheckKeyRevoked returns an error if the organisation has revoked its encryption key.
	CheckKeyRevoked func(org string) error

	// lags holds an uploadLag for each node.
	lags    sync.Map
	settled settledSessions
	reads   singleflight.Group
}

// Report records a node's report, and compares its sandboxes with the sessions' records.
func (r *Reconciler) Report(ctx context.Context, report *nodev1.ReportRequest) (*nodev1.ReportResponse, error) {
	node := report.GetStatus().GetNode().GetId()
	recordErr := r.recordReport(ctx, report)
	if recordErr != nil && !r.Fleet.Remote() {
		return nil, recordErr
	}
	sandboxes := map[string][]*nodev1.Sandbox{}
	for _, sandbox := range report.GetSandboxes() {
		org := sandbox.GetRef().GetOrganisation()
		sandboxes[org] = append(sandboxes[org], sandbox)
	}
	if recordErr != nil {
		return r.renewUnrecorded(ctx, node, sandboxes, recordErr)
	}
	base := r.baseTemplate(ctx, arch.Of(report.GetStatus().GetNode().GetArchitecture()))
	// The index only adds the organisations whose sandboxes have all vanished from the node. A
	// reported sandbox is always compared with its own record.
	orgs := slices.AppendSeq(r.Store.Queues.Sandboxes.Organisations(node), maps.Keys(sandboxes))
	orgs = slices.Compact(slices.Sorted(slices.Values(orgs)))

	all := &comparison{Reconciler: r, node: node, lag: uploadLag{reported: time.Now()}}
	known, settled := r.settled.take(node), sessionsByOrg{}
	for org, one := range forEachOrganisation(ctx, orgs, sandboxes, func(ctx context.Context, org string) (*comparison, error) {
		one := &comparison{Reconciler: r, node: node}
		return one, one.compare(ctx, org, sandboxes[org], known[org])
	}) {
		all.add(one)
		settled[org] = one.untouched
		delete(sandboxes, org)
	}
	r.lags.Store(node, all.lag)
	r.settled.put(node, settled)
	if len(all.repairs) > 0 {
		waiting, cancel := rpc.WithStepTimeout(ctx, repairWait)
		defer cancel()
		select {
		case <-r.Jobs.Start("apply the report of node "+node, repairTimeout, all.repair):
		case <-waiting.Done():
		}
	}

	answer := &nodev1.ReportResponse{UnreachableOrganisations: slices.Sorted(maps.Keys(sandboxes))}
	if report.GetStatus().GetLeaving() {
		answer.CompletedHandoverId = r.Drainer.ContinueHandover(node, report.GetStatus().GetHandoverId())
	}
	if r.Fleet.Remote() {
		answer.Lease, answer.Owned = durationpb.New(r.Fleet.Lease()), all.owned
	}
	if base != nil {
		answer.DefaultPool = &nodev1.WarmPool{TemplateDigest: base.GetDigest(), Size: sessions.DefaultSize(r.Settings)}
	}
	return answer, nil
}

// recordReport writes a node's built-in template and its status.
func (r *Reconciler) recordReport(ctx context.Context, report *nodev1.ReportRequest) error {
	ctx, cancel := rpc.WithStepTimeout(ctx, recordTimeout)
	defer cancel()
	var offers errgroup.Group
	if base := report.GetTemplates()[templatename.Base]; base != nil {
		offers.Go(func() error { return r.Store.OfferBuiltIn(ctx, base) })
	}
	if !r.Fleet.Remote() {
		// A single machine counts as ready once its status is written, so the templates must come first.
		if err := offers.Wait(); err != nil {
			return err
		}
	}
	err := r.Fleet.RecordReport(ctx, report.GetStatus())
	_ = offers.Wait() // A failure must not cost the node its lease, and the next report offers the template again.
	return err
}

// baseTemplate shares its read between concurrent reports. It returns nil if Redis is slow.
func (r *Reconciler) baseTemplate(ctx context.Context, architecture string) *nodev1.Template {
	ctx, cancel := rpc.WithStepTimeout(ctx, readTimeout)
	defer cancel()
	select {
	case read := <-r.reads.DoChan(templatename.BaseFor(architecture), func() (any, error) { return r.Store.BuiltInTemplate(r.Jobs.Context(), architecture) }):
		return read.Val.(*nodev1.Template)
	case <-ctx.Done():
		return nil
	}
}

// requireOrganisation fails for an organisation that Redis does not know. Its sandboxes are then
// treated like those of an unreachable one: they get no lease, but are never destroyed.
func (r *Reconciler) requireOrganisation(ctx context.Context, org string) error {
	found, err := r.Store.Organisation(ctx, org)
	if err == nil && found == nil {
		return status.Errorf(codes.NotFound, "there is no organisation %.80q", org)
	}
	return err
}

// renewUnrecorded answers a report while the shard that holds the reports is unreachable. Another
// scheduler may still reach that shard, and consider the node lost. So the lease is first written
// to each organisation's own shard, which is checked before a session starts elsewhere.
func (r *Reconciler) renewUnrecorded(ctx context.Context, node string, sandboxes map[string][]*nodev1.Sandbox, cause error) (*nodev1.ReportResponse, error) {
	hosted := slices.Collect(maps.Keys(sandboxes))
	answer := &nodev1.ReportResponse{OwnedLease: durationpb.New(r.Fleet.Lease())}
	for _, owned := range forEachOrganisation(ctx, hosted, sandboxes, func(ctx context.Context, org string) (owned []*nodev1.SandboxRef, _ error) {
		if err := r.requireOrganisation(ctx, org); err != nil {
			return nil, err
		}
		if err := r.Store.PutNodeLease(ctx, org, node, r.Settings.NodeTimeout); err != nil {
			return nil, err
		}
		var reported []string
		for _, sandbox := range sandboxes[org] {
			reported = append(reported, sandbox.GetRef().GetSessionId())
		}
		found, err := r.Store.Sessions(ctx, org, reported)
		for _, sandbox := range sandboxes[org] {
			// A start that is under way gets no lease, because it can move to another node without that check.
			ref := sandbox.GetRef()
			if session := found[ref.GetSessionId()]; session != nil && session.GetGeneration() == ref.GetGeneration() && state.OwnsGeneration(node, session, ref.GetGeneration()) {
				owned = append(owned, ref)
			}
		}
		return owned, err
	}) {
		answer.Owned = append(answer.Owned, owned...)
	}
	if len(answer.GetOwned()) == 0 {
		return nil, cause
	}
	return answer, nil
}

// forEachOrganisation calls check for all of orgs at once, and returns the results of the
// calls that succeeded in time. An organisation with no sandbox on the node gets less time.
func forEachOrganisation[T any](ctx context.Context, orgs []string, sandboxes map[string][]*nodev1.Sandbox, check func(context.Context, string) (T, error)) map[string]T {
	var mu sync.Mutex
	var checks sync.WaitGroup
	results := map[string]T{}
	for _, org := range orgs {
		timeout := compareTimeout
		if sandboxes[org] == nil {
			timeout = readTimeout
		}
		checks.Go(func() {
			ctx, cancel := rpc.WithStepTimeout(ctx, timeout)
			defer cancel()
			if result, err := check(ctx, org); err == nil {
				mu.Lock()
				defer mu.Unlock()
				results[org] = result
			}
		})
	}
	checks.Wait()
	return results
}
