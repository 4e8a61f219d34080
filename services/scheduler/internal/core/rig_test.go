package core

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/testbed"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/retention"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

const org = "acme"

// rig is a scheduler's core on a real Redis, with fake nodes and a fake bucket. It runs no
// background loops, so a test calls the passes that it needs.
type rig struct {
	*Core
	t     *testing.T
	redis config.Redis
	// node is the first of nodes.
	node   *fakeNode
	nodes  []*fakeNode
	bucket *fakeBucket
	// remote makes it a fleet, with leases and claims.
	remote bool
	stop   context.CancelFunc
}

// newRig returns one machine, whose node is called n.
func newRig(t *testing.T) *rig { return openRig(t, false, "n") }

// newFleetRig returns a fleet with the nodes a and b.
func newFleetRig(t *testing.T) *rig { return openRig(t, true, "a", "b") }

func openRig(t *testing.T, remote bool, nodes ...string) *rig {
	redis := config.Redis{URL: testbed.Redis(t)}
	db, err := store.Open(redis)
	require.NoError(t, err)
	require.NoError(t, db.EnsureOrganisation(t.Context(), org))
	go db.Listen(t.Context())

	r := &rig{t: t, redis: redis, remote: remote, bucket: newFakeBucket()}
	for _, id := range nodes {
		r.nodes = append(r.nodes, newFakeNode(t, id, r.bucket))
	}
	r.node = r.nodes[0]
	r.start(db)
	return r
}

// start runs a new scheduler, whose operations stop when r.stop is called.
func (r *rig) start(db *store.Store) {
	nodes := fleet.New(db, time.Minute, nil)
	if r.remote {
		nodes = fleet.New(db, 100*time.Millisecond, func(_, address string) (*grpc.ClientConn, error) { return rpc.Dial(address) })
	}
	lifetime, stop := context.WithCancel(r.t.Context())
	r.Core, r.stop = New(lifetime, db, nodes, Peers{BucketRecords: r.bucket, Storage: r.bucket, OwnKeys: noOwnKeys{}}, config.Default().Scheduler), stop
	r.report()
}

// report sends a report from each node that is not silent.
func (r *rig) report() {
	for _, node := range r.nodes {
		if !node.silent {
			r.reportFrom(node)
		}
	}
}

func (r *rig) reportFrom(node *fakeNode) *nodev1.ReportResponse {
	request := node.report()
	answer, err := r.Reconciler.Report(r.t.Context(), request)
	require.NoError(r.t, err)
	if r.remote {
		// The fleet keeps this status, and goes by its timeout if that is longer than its own. So
		// however slow the test is, a node is lost only when silence says so.
		node.silent, node.status, request.Status.Timeout = false, request.GetStatus(), durationpb.New(time.Hour)
	}
	return answer
}

// silence stops a node's reports, and waits until its lease has expired and its sessions have failed.
func (r *rig) silence(node *fakeNode) {
	node.silent, node.status.Timeout = true, nil
	require.Eventually(r.t, func() bool {
		r.fleet.NoteDatabaseWrite()
		_, err := r.fleet.Refresh(r.t.Context())
		return err == nil && r.fleet.LeaseExpired(node.id)
	}, time.Minute, 10*time.Millisecond)
	require.NoError(r.t, r.Reconciler.FailSessionsOn(r.t.Context(), org, node.id))
}

// nodesOf returns a session's node, and the other one of a fleet.
func (r *rig) nodesOf(id string) (home, other *fakeNode) {
	if r.read(id).GetNode() == r.nodes[0].id {
		return r.nodes[0], r.nodes[1]
	}
	return r.nodes[1], r.nodes[0]
}

func (r *rig) create(req *coppicev1.CreateSessionRequest) string {
	session, err := r.Sessions.Create(r.t.Context(), org, "", req)
	require.NoError(r.t, err)
	return session.GetId()
}

func (r *rig) read(id string) *store.Session {
	session, err := r.store.Session(r.t.Context(), org, id)
	require.NoError(r.t, err)
	return session
}

func (r *rig) edit(id string, change func(*store.Session)) {
	_, err := r.store.UpdateSession(r.t.Context(), org, id, func(_ *store.Txn, session *store.Session) error {
		change(session)
		return nil
	})
	require.NoError(r.t, err)
}

// awaitSession waits until a session has no operation, and ready is true of it.
func (r *rig) awaitSession(id string, ready func(*store.Session) bool) *store.Session {
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	session, err := r.store.AwaitSession(ctx, org, id, func(s *store.Session) bool { return s.Idle() && ready(s) })
	require.NoError(r.t, err)
	return session
}

func (r *rig) history(id string) retention.History {
	history, err := r.store.History(r.t.Context(), r.read(id))
	require.NoError(r.t, err)
	return history
}

func (r *rig) events(id string) (kinds []coppicev1.EventType) {
	events, err := r.store.Events(r.t.Context(), org, id, "")
	require.NoError(r.t, err)
	for _, event := range events {
		kinds = append(kinds, event.GetType())
	}
	return kinds
}

// sandboxesOf returns the states of a session's sandboxes on all nodes, by generation.
func (r *rig) sandboxesOf(id string) map[uint64]nodev1.SandboxState {
	found := map[uint64]nodev1.SandboxState{}
	for _, node := range r.nodes {
		for key, current := range node.states() {
			if key.session == id {
				found[key.generation] = current
			}
		}
	}
	return found
}
