package fleet

import (
	"context"
	"maps"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
)

const (
	// reportOverdue is how old a node's last report may be before the node gets no new sandboxes.
	// Nodes report every two seconds.
	reportOverdue = 10 * time.Second
	// outageGap is the gap in database writes, or in the reports of all nodes, that counts as an
	// outage of the control plane.
	outageGap = 5 * time.Second
)

// Lease is how long a node's sandboxes may run after a report. The rest of the timeout gives the
// node time to freeze them.
func (f *Fleet) Lease() time.Duration { return f.timeout * 3 / 4 }

// NeedsChallenge reports whether a report comes from a lost node and lacks a recent challenge.
// Such a report may have been delayed in the network, so it does not prove that the node is back.
func (f *Fleet) NeedsChallenge(id string, challenge time.Time) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	n := f.nodes[id]
	return n != nil && !n.isAlive() && time.Since(challenge).Abs() > reportOverdue
}

// RecordReport stores a report that this scheduler has received.
func (f *Fleet) RecordReport(ctx context.Context, report *nodev1.NodeStatus) error {
	report.Node.ReportTime, report.Timeout = timestamppb.Now(), durationpb.New(f.timeout)
	if err := f.store.Nodes.PutReport(ctx, report); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.update(report)
}

// NoteDatabaseWrite records that the database accepts writes, without which no node can report.
// Call it about once a second.
func (f *Fleet) NoteDatabaseWrite() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.noteActivity(&f.lastWrite)
}

func (f *Fleet) noteActivity(last *time.Time) {
	if time.Since(*last) > outageGap {
		f.availableSince = time.Now()
	}
	*last = time.Now()
}

// Refresh reads the reports that any scheduler has received, and returns the ids of the lost
// nodes.
func (f *Fleet) Refresh(ctx context.Context) (lost []string, err error) {
	began := time.Now()
	draining, err := f.store.Nodes.Draining(ctx)
	if err != nil {
		return nil, err
	}
	reports, err := f.store.Nodes.Reports(ctx)
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	// A refresh that began earlier may end later.
	if began.After(f.refreshStart) {
		f.draining, f.refreshStart = draining, began
	}
	deleted := maps.Clone(f.nodes)
	for _, report := range reports {
		id := report.GetNode().GetId()
		// Schedulers' clocks differ, so a report with any other time counts as newer.
		if n := f.nodes[id]; n == nil || (n.lastReport.Before(began) && !report.GetNode().GetReportTime().AsTime().Equal(n.reported())) {
			if err := f.update(report); err != nil {
				return nil, err
			}
		}
		delete(deleted, id)
	}
	for id, n := range f.nodes {
		if deleted[id] != nil && n.lastReport.Before(began) {
			n.markLost()
			delete(f.nodes, id)
		} else if timeout := max(f.timeout, n.status.GetTimeout().AsDuration()); began.Sub(n.lastReport) > timeout && f.availableFor(timeout) {
			n.markLost()
			lost = append(lost, id)
		}
	}
	return lost, nil
}

func (f *Fleet) availableFor(d time.Duration) bool {
	return time.Since(f.lastWrite) <= outageGap && time.Since(f.availableSince) > d
}

// LeaseExpired reports whether a node's lease has certainly expired, and the node has had a full
// timeout in which to report since the control plane's last outage.
func (f *Fleet) LeaseExpired(id string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return !f.nodes[id].isAlive() && f.availableFor(f.timeout)
}

func (f *Fleet) update(report *nodev1.NodeStatus) error {
	id := report.GetNode().GetId()
	n := f.nodes[id]
	// A node may report a different address to each scheduler, so a working connection is kept.
	if !n.isAlive() || (n.address != report.GetAddress() && n.conn.GetState() != connectivity.Ready) {
		conn, err := f.connect(id, report.GetAddress())
		if err != nil {
			return err
		}
		if n != nil {
			n.markLost()
		}
		n = &node{conn: conn, address: report.GetAddress()}
		n.alive, n.markLost = context.WithCancel(context.Background())
		context.AfterFunc(n.alive, func() { conn.Close() })
		f.nodes[id] = n
	}
	n.status, n.lastReport, n.reserved, n.taken = report, time.Now(), nil, map[*nodev1.WarmPool]uint32{}
	f.noteActivity(&f.lastReport)
	return nil
}

func (f *Fleet) connect(id, address string) (*grpc.ClientConn, error) {
	if !f.Remote() {
		return rpc.Dial(address)
	}
	conn, err := f.dial(id, address)
	if err == nil {
		// Connecting now reveals an unreachable node before a sandbox is placed on it.
		conn.Connect()
	}
	return conn, err
}

func (n *node) reported() time.Time { return n.status.GetNode().GetReportTime().AsTime() }

func (n *node) silent() bool { return !n.isAlive() || time.Since(n.reported()) > reportOverdue }
