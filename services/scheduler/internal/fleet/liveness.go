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
	// lateAfter is when a node that reports every two seconds is in doubt.
	lateAfter = 10 * time.Second
	// outage is a gap, in writes or in the reports of all nodes, that means that the
	// control plane was away.
	outage = 5 * time.Second
)

// Lease is how long a node's sandboxes may run after a report. The rest of the
// timeout is the node's to freeze them in.
func (f *Fleet) Lease() time.Duration { return f.timeout * 3 / 4 }

// Doubts reports whether a report may be a late one of a node that is lost, since it
// carries no recent challenge.
func (f *Fleet) Doubts(id string, challenge time.Time) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	n := f.nodes[id]
	return n != nil && !n.isAlive() && time.Since(challenge).Abs() > lateAfter
}

// Heard takes in a report that has come to this scheduler.
func (f *Fleet) Heard(ctx context.Context, report *nodev1.NodeStatus) error {
	report.Node.ReportTime, report.Timeout = timestamppb.Now(), durationpb.New(f.timeout)
	if err := f.store.PutNode(ctx, report); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.update(report)
}

// Listening is told every second or so that the database takes writes, as it must for
// a node to be heard.
func (f *Fleet) Listening() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.noteSign(&f.wrote)
}

func (f *Fleet) noteSign(last *time.Time) {
	if time.Since(*last) > outage {
		f.listeningSince = time.Now()
	}
	*last = time.Now()
}

// Refresh takes in the reports that went to any scheduler, and returns the ids of
// the nodes that are lost.
func (f *Fleet) Refresh(ctx context.Context) (lost []string, err error) {
	began := time.Now()
	draining, err := f.store.Draining(ctx)
	if err != nil {
		return nil, err
	}
	reports, err := f.store.Nodes(ctx)
	if err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	// A refresh that began earlier may end later.
	if began.After(f.refreshed) {
		f.draining, f.refreshed = draining, began
	}
	deleted := maps.Clone(f.nodes)
	for _, report := range reports {
		id := report.GetNode().GetId()
		// Schedulers' clocks differ, so any other report is a newer one.
		if n := f.nodes[id]; n == nil || (n.heard.Before(began) && !report.GetNode().GetReportTime().AsTime().Equal(n.reported())) {
			if err := f.update(report); err != nil {
				return nil, err
			}
		}
		delete(deleted, id)
	}
	for id, n := range f.nodes {
		if deleted[id] != nil && n.heard.Before(began) {
			n.lose()
			delete(f.nodes, id)
		} else if timeout := max(f.timeout, n.status.GetTimeout().AsDuration()); began.Sub(n.heard) > timeout && f.listenedFor(timeout) {
			n.lose()
			lost = append(lost, id)
		}
	}
	return lost, nil
}

func (f *Fleet) listenedFor(d time.Duration) bool {
	return time.Since(f.wrote) <= outage && time.Since(f.listeningSince) > d
}

// Outwaited reports whether a node's lease has surely lapsed, and it has had as long
// to be heard since the control plane was last away.
func (f *Fleet) Outwaited(id string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return !f.nodes[id].isAlive() && f.listenedFor(f.timeout)
}

func (f *Fleet) update(report *nodev1.NodeStatus) error {
	id := report.GetNode().GetId()
	n := f.nodes[id]
	// Each scheduler may hear a node from another of its addresses, so one that works is kept.
	if !n.isAlive() || (n.address != report.GetAddress() && n.conn.GetState() != connectivity.Ready) {
		conn, err := f.connect(id, report.GetAddress())
		if err != nil {
			return err
		}
		if n != nil {
			n.lose()
		}
		n = &node{conn: conn, address: report.GetAddress()}
		n.alive, n.lose = context.WithCancel(context.Background())
		context.AfterFunc(n.alive, func() { conn.Close() })
		f.nodes[id] = n
	}
	n.status, n.heard, n.reserved, n.starts = report, time.Now(), nil, 0
	f.noteSign(&f.heard)
	return nil
}

func (f *Fleet) connect(id, address string) (*grpc.ClientConn, error) {
	if !f.Remote() {
		return rpc.Dial(address)
	}
	conn, err := f.dial(id, address)
	if err == nil {
		// So that a node which cannot be reached is known to be, before it is needed.
		conn.Connect()
	}
	return conn, err
}

func (n *node) reported() time.Time { return n.status.GetNode().GetReportTime().AsTime() }

func (n *node) silent() bool { return !n.isAlive() || time.Since(n.reported()) > lateAfter }
