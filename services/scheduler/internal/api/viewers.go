package api

import (
	"cmp"
	"context"
	"errors"
	"io"
	"iter"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/rpc"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/diff"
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
		return call(rpc.ToViewer(ctx, v.snapshot.GetOrganisation(), v.snapshot.GetSnapshotId()), guestv1.NewWorkServiceClient(conn))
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

func (f files) DiffFiles(req *coppicev1.DiffFilesRequest, stream grpc.ServerStreamingServer[coppicev1.DiffFilesResponse]) error {
	ctx := stream.Context()
	session, from, err := f.Sessions.Point(ctx, organisation(ctx), req.GetSession(), req.GetFromSnapshot())
	if err != nil {
		return err
	}
	_, to, err := f.Sessions.Point(ctx, organisation(ctx), session.GetId(), req.GetToSnapshot())
	if err != nil {
		return err
	}
	send := func(changes []*coppicev1.FileChange) error {
		return stream.Send(&coppicev1.DiffFilesResponse{FromSnapshotId: from.GetSnapshot().GetId(), ToSnapshotId: to.GetSnapshot().GetId(), Changes: changes})
	}
	if err := send(nil); err != nil {
		return err
	}
	viewers, err := f.holdViewers(ctx, session, from, to)
	if err != nil {
		return err
	}
	walk := &guestv1.WalkFilesRequest{Location: &coppicev1.Location{Path: "/"}, AfterPath: req.GetAfterPath()}
	if req.GetLocation() != nil {
		walk.Location = withUser(req.GetLocation(), session)
	}
	found, err := diff.Compare(ctx, tree{viewers[0], walk}, tree{viewers[1], walk}, send)
	if err == nil && !found && len(req.GetAfterPath()) == 0 {
		return status.Errorf(codes.NotFound, "%q is on the disk at neither point", walk.GetLocation().GetPath())
	}
	return err
}

// tree is a diff.Tree in a viewer.
type tree struct {
	*viewer
	walk *guestv1.WalkFilesRequest
}

func (t tree) Walk(ctx context.Context) iter.Seq2[*guestv1.WalkedFile, error] {
	return func(yield func(*guestv1.WalkedFile, error) bool) {
		err := t.do(ctx, func(ctx context.Context, work guestv1.WorkServiceClient) error {
			stream, err := work.WalkFiles(ctx, t.walk)
			for err == nil {
				var page *guestv1.WalkFilesResponse
				page, err = stream.Recv()
				for _, file := range page.GetFiles() {
					if !yield(file, nil) {
						return nil
					}
				}
			}
			if errors.Is(err, io.EOF) {
				return nil
			}
			return err
		})
		if err != nil {
			yield(nil, err)
		}
	}
}

func (t tree) Digest(ctx context.Context, paths [][]byte) (digests [][]byte, err error) {
	err = t.do(ctx, func(ctx context.Context, work guestv1.WorkServiceClient) error {
		reply, err := work.DigestFiles(ctx, &guestv1.DigestFilesRequest{Paths: paths})
		digests = reply.GetDigests()
		return err
	})
	return digests, err
}
