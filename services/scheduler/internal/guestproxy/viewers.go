package guestproxy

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
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// viewer is a client for a temporary sandbox in which a node reads the files of a snapshot or
// of a copy of a live disk.
type viewer struct {
	fleet *fleet.Fleet
	node  string
	// id is the caller's name for the disk, and snapshot is the node's.
	id       string
	snapshot *nodev1.SnapshotRef
}

// findDisk returns the disk of the snapshot with an id or name. If snapshot is empty, it returns
// the session's current disk.
func (p *Proxy) findDisk(ctx context.Context, call Call, idOrName, snapshot string) (*store.Session, sessions.Disk, error) {
	if session, err := p.readOnlySession(ctx, call, idOrName); err != nil {
		return nil, sessions.Disk{}, err
	} else if session != nil {
		return p.Sessions.DiskToRead(ctx, call.Caller.GetOrganisation(), session.GetId(), snapshot)
	}
	session, found, err := p.Sessions.SnapshotToRead(ctx, call.Caller.GetOrganisation(), idOrName, snapshot)
	return session, sessions.Disk{ID: found.GetSnapshot().GetId(), Snapshot: found}, err
}

// openViewers returns a viewer for each disk. The nodes keep them until ctx ends.
func (p *Proxy) openViewers(ctx context.Context, session *store.Session, disks ...sessions.Disk) ([]*viewer, error) {
	var viewers []*viewer
	byNode := map[string]*nodev1.HoldViewersRequest{}
	for _, disk := range disks {
		v, err := p.placeViewer(session, disk)
		if err != nil {
			return nil, err
		}
		hold := cmp.Or(byNode[v.node], &nodev1.HoldViewersRequest{TemplateDigest: session.Record.GetTemplate().GetDigest()})
		hold.Snapshots, hold.CopyOf = append(hold.Snapshots, v.snapshot), disk.CopyOf
		viewers, byNode[v.node] = append(viewers, v), hold
	}
	for node, req := range byNode {
		err := p.Snapshots.WithKey(ctx, session.GetOrganisation(), node, func() error {
			return p.Fleet.CallOnce(node, func(conn *grpc.ClientConn) error {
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

func (p *Proxy) placeViewer(session *store.Session, disk sessions.Disk) (*viewer, error) {
	if disk.Snapshot == nil {
		// A copy has no record of its owner, so its name includes the session's id. That keeps
		// other sessions' callers from reading it.
		name := ids.DiskCopy.For(session.GetId() + disk.ID)
		return &viewer{fleet: p.Fleet, node: session.GetNode(), id: disk.ID, snapshot: session.SnapshotRef(name)}, nil
	}
	node, err := p.Fleet.Place(fleet.Requirements{Snapshot: disk.Snapshot, DiskOnly: true, Home: disk.Snapshot.GetNode()})
	return &viewer{fleet: p.Fleet, node: node.GetId(), id: disk.ID, snapshot: session.SnapshotRef(disk.ID)}, err
}

// do makes a single attempt at a call. If the viewer is gone, the caller's retry opens a new one.
func (v *viewer) do(ctx context.Context, call func(context.Context, guestv1.WorkServiceClient) error) error {
	return v.fleet.CallOnce(v.node, func(conn *grpc.ClientConn) error {
		return call(rpc.WithSnapshot(ctx, v.snapshot.GetOrganisation(), v.snapshot.GetSnapshotId()), guestv1.NewWorkServiceClient(&guestConn{node: conn}))
	})
}

// withDefaultUser fills in the session's default user, which a viewer does not know.
func withDefaultUser(location *coppicev1.Location, session *store.Session) *coppicev1.Location {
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

// readFiles calls read on the files that a request names, and returns the client that it used.
// If the session is asleep and the caller may not wake it, a viewer reads its disk instead.
func (p *Proxy) readFiles(ctx context.Context, call Call, req readRequest, epoch uint64, read func(*guest, *coppicev1.Location) error) (*guest, error) {
	if req.GetSnapshot() == "" {
		g := p.guestFor(call, req)
		g.epoch = epoch
		// A transfer that began in the sandbox cannot resume in a viewer, since the file may have been replaced.
		if err := read(g, req.GetLocation()); !errors.As(err, new(asleepError)) || epoch != 0 {
			return g, err
		}
	}
	session, disk, err := p.findDisk(ctx, call, req.GetSession(), req.GetSnapshot())
	if err != nil {
		return nil, err
	}
	viewers, err := p.openViewers(ctx, session, disk)
	if err != nil {
		return nil, err
	}
	g := &guest{Proxy: p, viewer: viewers[0]}
	return g, read(g, withDefaultUser(req.GetLocation(), session))
}
