package api

import (
	"cmp"
	"context"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// viewer is a line to the sandbox in which a snapshot's files are read.
type viewer struct {
	fleet    *fleet.Fleet
	node     string
	snapshot *nodev1.SnapshotRef
}

// holdViewers returns a viewer of each snapshot, which is there until ctx ends.
func (b *Backend) holdViewers(ctx context.Context, session *store.Session, snapshots ...*recordv1.Snapshot) ([]*viewer, error) {
	var viewers []*viewer
	byNode := map[string][]*nodev1.SnapshotRef{}
	for _, snapshot := range snapshots {
		node, err := b.Fleet.Place(fleet.Need{Snapshot: snapshot, DiskOnly: true, Home: snapshot.GetNode()})
		if err != nil {
			return nil, err
		}
		v := &viewer{fleet: b.Fleet, node: node.GetId(), snapshot: session.SnapshotRef(snapshot.GetSnapshot().GetId())}
		viewers, byNode[v.node] = append(viewers, v), append(byNode[v.node], v.snapshot)
	}
	for node, refs := range byNode {
		err := b.Sessions.WithKey(ctx, session.GetOrganisation(), node, func() error {
			return b.Fleet.Once(node, func(conn *grpc.ClientConn) error {
				hold, err := nodev1.NewViewServiceClient(conn).HoldViewers(ctx,
					&nodev1.HoldViewersRequest{Snapshots: refs, TemplateDigest: session.Record.GetTemplate().GetDigest()})
				if err == nil {
					_, err = hold.Recv()
				}
				return err
			})
		})
		if err != nil {
			return nil, rpc.Wrap(err, "open the snapshot")
		}
	}
	return viewers, nil
}

// do makes one attempt at a call. A viewer is not waited for: the caller's repeat gets a new one.
func (v *viewer) do(ctx context.Context, call func(context.Context, guestv1.WorkServiceClient) error) error {
	return v.fleet.Once(v.node, func(conn *grpc.ClientConn) error {
		return call(rpc.ToViewer(ctx, v.snapshot.GetOrganisation(), v.snapshot.GetSnapshotId()), workClient(conn))
	})
}

// withUser names the session's default user, of whom a viewer knows nothing.
func withUser(location *coppicev1.Location, session *store.Session) *coppicev1.Location {
	location = proto.CloneOf(location)
	location.User = cmp.Or(location.GetUser(), session.Record.GetTemplate().GetUser())
	return location
}

// readRequest is a request that reads a session's files, or a snapshot's.
type readRequest interface {
	GetSession() string
	GetSnapshot() string
	GetLocation() *coppicev1.Location
}

// source returns the line to the files that a request reads, and where to find its own.
func (b *Backend) source(ctx context.Context, req readRequest, epoch uint64) (*guest, *coppicev1.Location, error) {
	if req.GetSnapshot() == "" {
		return b.guest(req.GetSession(), epoch), req.GetLocation(), nil
	}
	session, snapshot, err := b.Sessions.Point(ctx, organisation(ctx), req.GetSession(), req.GetSnapshot())
	if err != nil {
		return nil, nil, err
	}
	viewers, err := b.holdViewers(ctx, session, snapshot)
	if err != nil {
		return nil, nil, err
	}
	return &guest{Backend: b, viewer: viewers[0]}, withUser(req.GetLocation(), session), nil
}
