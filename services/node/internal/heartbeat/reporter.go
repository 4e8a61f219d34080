// Package heartbeat sends the node's status and usage to the schedulers, and holds the lease
// that their responses grant.
package heartbeat

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/sizes"
	"github.com/coppice/coppice/internal/uptime"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/node/internal/diskpressure"
	"github.com/coppice/coppice/services/node/internal/images"
	"github.com/coppice/coppice/services/node/internal/pool"
	"github.com/coppice/coppice/services/node/internal/registry"
	"github.com/coppice/coppice/services/node/internal/sandbox"
)

const (
	reportInterval = 2 * time.Second
	reportTimeout  = 10 * time.Second
	// retryInterval is short because the next report may reach a different scheduler.
	retryInterval = 250 * time.Millisecond
)

// Reporter reports the node to the schedulers.
type Reporter struct {
	Fleet    nodev1.FleetServiceClient
	Host     *sandbox.Host
	Registry *registry.Registry
	Pool     *pool.Pool
	Images   *images.Images
	// Lease is renewed by each response. It is nil outside a fleet.
	Lease *Lease

	mu   sync.Mutex
	info NodeInfo
	// lastAccepted is when a scheduler last accepted a report.
	lastAccepted *timestamppb.Timestamp
	// lastError is why the last report failed, or why the scheduler gives the node no sandboxes.
	lastError string
	leaving   bool
	// handoverID identifies a request to leave that also stores the node's local snapshots.
	handoverID, completedHandoverID string
}

// NodeInfo is the part of a report that comes from the node's settings and its storage.
type NodeInfo struct {
	// Address is where schedulers call the node.
	Address       string
	StoresLocally bool
	StorageID     string
	// StorageProblem is why storage cannot be used yet.
	StorageProblem string
	Templates      map[string]*nodev1.Template
}

// UpdateInfo changes what the node reports, and has the next report sent at once.
func (r *Reporter) UpdateInfo(update func(*NodeInfo)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	update(&r.info)
	r.Host.RequestReport()
}

// Run sends reports until ctx ends.
func (r *Reporter) Run(ctx context.Context) {
	for timeout := reportTimeout; ctx.Err() == nil; {
		wait := reportInterval
		if response, err := r.report(ctx, timeout); err != nil {
			wait = retryInterval
		} else if lease := response.GetLease().AsDuration(); lease > 0 {
			timeout = min(reportTimeout, lease/3)
		}
		select {
		case <-time.After(wait):
		case <-r.Host.ReportRequests:
		case <-ctx.Done():
		}
	}
}

// report sends one report and applies its response.
func (r *Reporter) report(ctx context.Context, timeout time.Duration) (*nodev1.ReportResponse, error) {
	request, sandboxes, sent := r.describeNode(), r.Registry.All(), uptime.Now()
	request.Status.Uptime = durationpb.New(sent)
	for _, sb := range sandboxes {
		request.Sandboxes = append(request.Sandboxes, sb.Status())
	}
	call, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	response, err := r.Fleet.Report(call, request, grpc.WaitForReady(true))
	for response.GetChallenge() != nil {
		request.Challenge = response.GetChallenge()
		response, err = r.Fleet.Report(call, request, grpc.WaitForReady(true))
	}
	if err == nil && r.Lease != nil {
		r.Lease.Renew(sent, sandboxes, response)
	}
	if shape := response.GetDefaultPool(); shape != nil && sizes.Excess(shape.GetSize(), r.Registry.Capacity()) == "" {
		r.Pool.SetDefault(shape)
	}
	if advice := response.GetPoolAdvice(); advice != nil {
		r.Pool.Follow(advice)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	message := cmp.Or(status.Convert(err).Message(), response.GetRejectionReason())
	if message != "" && message != r.lastError && ctx.Err() == nil {
		slog.Warn("a report to the scheduler failed or was rejected", "error", message)
	}
	if r.lastError = message; err == nil {
		r.lastAccepted = timestamppb.Now()
		r.completedHandoverID = cmp.Or(response.GetCompletedHandoverId(), r.completedHandoverID)
	}
	return response, err
}

// describeNode builds a report without its list of sandboxes.
func (r *Reporter) describeNode() *nodev1.ReportRequest {
	r.mu.Lock()
	info, leaving, handoverID := r.info, r.leaving, r.handoverID
	r.mu.Unlock()

	driver, vol, poolStats := r.Host.Driver, r.Host.Volume, r.Pool.Stats()
	space, err := vol.Space()
	if err == nil {
		r.Registry.SetDiskCapacity(space.Size)
	}
	templates, _ := vol.Templates()
	node := &nodev1.NodeStatus{
		Node: &coppicev1.Node{
			Id:              r.Host.Config.ID,
			Problem:         cmp.Or(status.Convert(vol.CheckFreeSpace()).Message(), info.StorageProblem, poolStats.Problem),
			Architecture:    arch.Native,
			Isolation:       driver.Name,
			IsolationReason: driver.Reason,
			Compatibility:   driver.Host.Key,
			RuntimeDigest:   r.Host.Runtimes.Installed,
			RuntimeVersion:  driver.Runtime.GetVersion(),
			Capacity:        r.Registry.Capacity(),
			Limit:           r.Registry.Limit(),
			Promised:        r.Registry.Allocated(),
			FreeDiskBytes:   space.Free,
			Sandboxes:       uint32(len(r.Registry.All())),
			PoolHits:        poolStats.Hits,
			PoolMisses:      poolStats.Misses,
			TemplateDigests: templates,
			TemplateFetches: r.Images.TemplateFetches.Load(),
		},
		Address: info.Address, StoresLocally: info.StoresLocally, StorageId: info.StorageID, Leaving: leaving, HandoverId: handoverID,
		MountsDisk: driver.Host.MountsDisk, Pressure: diskpressure.Level(space), VolumeId: vol.ID, Runtimes: driver.Host.Runtimes,
	}
	node.Pools = poolStats.Warm
	for _, warm := range node.GetPools() {
		node.Node.WarmSandboxes += warm.GetCount()
	}
	return &nodev1.ReportRequest{Status: node, Templates: info.Templates}
}

// Status returns what the node would report now, and the outcome of its last report.
func (r *Reporter) Status() *nodev1.GetStatusResponse {
	node := r.describeNode().GetStatus()
	node.Node.Sandboxes += r.Registry.Starting()
	r.mu.Lock()
	defer r.mu.Unlock()
	node.Node.ReportTime = r.lastAccepted
	return &nodev1.GetStatusResponse{Status: node, ReportError: r.lastError, HandedOver: r.handoverID != "" && r.handoverID == r.completedHandoverID}
}

// Leave makes the reports ask the schedulers to drain the node, or cancels that request.
func (r *Reporter) Leave(req *nodev1.LeaveRequest) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if req.GetCancel() {
		r.handoverID = ""
	} else if req.GetStoreHistory() && r.handoverID == "" {
		r.handoverID = rand.Text()
	}
	if leaving := !req.GetCancel(); r.leaving != leaving {
		r.leaving = leaving
		r.Host.RequestReport()
	}
}
