package api

import (
	"cmp"
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// viewer is a line to the sandbox in which a snapshot's files, or a copy's, are read.
type viewer struct {
	fleet *fleet.Fleet
	node  string
	// id is how callers name the files, and snapshot how the node does.
	id       string
	snapshot *nodev1.SnapshotRef
}

// point finds the files that a snapshot's id or name stands for, or with none the present ones.
func (b *Backend) point(ctx context.Context, idOrName, snapshot string) (*store.Session, lifecycle.Disk, error) {
	if session, err := b.readOnlySession(ctx, idOrName); err != nil {
		return nil, lifecycle.Disk{}, err
	} else if session != nil {
		return b.Sessions.DiskToRead(ctx, organisation(ctx), session.GetId(), snapshot)
	}
	session, found, err := b.Sessions.Point(ctx, organisation(ctx), idOrName, snapshot)
	return session, lifecycle.Disk{ID: found.GetSnapshot().GetId(), Snapshot: found}, err
}

// holdViewers returns a viewer of each disk, which is there until ctx ends.
func (b *Backend) holdViewers(ctx context.Context, session *store.Session, disks ...lifecycle.Disk) ([]*viewer, error) {
	var viewers []*viewer
	byNode := map[string]*nodev1.HoldViewersRequest{}
	for _, disk := range disks {
		v, err := b.placeViewer(session, disk)
		if err != nil {
			return nil, err
		}
		hold := cmp.Or(byNode[v.node], &nodev1.HoldViewersRequest{TemplateDigest: session.Record.GetTemplate().GetDigest()})
		hold.Snapshots, hold.CopyOf = append(hold.Snapshots, v.snapshot), disk.CopyOf
		viewers, byNode[v.node] = append(viewers, v), hold
	}
	for node, req := range byNode {
		err := b.Sessions.WithKey(ctx, session.GetOrganisation(), node, func() error {
			return b.Fleet.CallOnce(node, func(conn *grpc.ClientConn) error {
				hold, err := nodev1.NewViewServiceClient(conn).HoldViewers(ctx, req)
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

func (b *Backend) placeViewer(session *store.Session, disk lifecycle.Disk) (*viewer, error) {
	if disk.Snapshot == nil {
		// No record says whose a copy is, so its name on the node includes the session.
		name := ids.DiskCopy.For(session.GetId() + disk.ID)
		return &viewer{fleet: b.Fleet, node: session.GetNode(), id: disk.ID, snapshot: session.SnapshotRef(name)}, nil
	}
	node, err := b.Fleet.Place(fleet.Requirements{Snapshot: disk.Snapshot, DiskOnly: true, Home: disk.Snapshot.GetNode()})
	return &viewer{fleet: b.Fleet, node: node.GetId(), id: disk.ID, snapshot: session.SnapshotRef(disk.ID)}, err
}

// do makes one attempt at a call. A viewer is not waited for: the caller's repeat gets a new one.
func (v *viewer) do(ctx context.Context, call func(context.Context, guestv1.WorkServiceClient) error) error {
	return v.fleet.CallOnce(v.node, func(conn *grpc.ClientConn) error {
		return call(rpc.WithSnapshot(ctx, v.snapshot.GetOrganisation(), v.snapshot.GetSnapshotId()), guestv1.NewWorkServiceClient(&guestConn{node: conn}))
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

// readFiles calls read on the files that a request names, and returns the line that it used.
// If the session sleeps and the caller may not wake it, its disk is read instead.
func (b *Backend) readFiles(ctx context.Context, req readRequest, epoch uint64, read func(*guest, *coppicev1.Location) error) (*guest, error) {
	if req.GetSnapshot() == "" {
		g := b.guest(req.GetSession(), epoch)
		// A transfer that began in the sandbox cannot go on elsewhere: the file may have been replaced.
		if err := read(g, req.GetLocation()); !errors.As(err, new(asleepError)) || epoch != 0 {
			return g, err
		}
	}
	session, disk, err := b.point(ctx, req.GetSession(), req.GetSnapshot())
	if err != nil {
		return nil, err
	}
	viewers, err := b.holdViewers(ctx, session, disk)
	if err != nil {
		return nil, err
	}
	g := &guest{Backend: b, viewer: viewers[0]}
	return g, read(g, withUser(req.GetLocation(), session))
}
