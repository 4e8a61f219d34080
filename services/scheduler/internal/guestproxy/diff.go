package guestproxy

import (
	"context"
	"errors"
	"io"
	"iter"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/diff"
)

// DiffFiles streams the differences between two states of a session's files.
func (p *Proxy) DiffFiles(call Call, req *coppicev1.DiffFilesRequest, stream grpc.ServerStreamingServer[coppicev1.DiffFilesResponse]) error {
	ctx := stream.Context()
	session, from, err := p.findDisk(ctx, call, req.GetSession(), req.GetFromSnapshot())
	if err != nil {
		return err
	}
	_, to, err := p.findDisk(ctx, call, session.GetId(), req.GetToSnapshot())
	if err != nil {
		return err
	}
	send := func(changes []*coppicev1.FileChange) error {
		return stream.Send(&coppicev1.DiffFilesResponse{FromSnapshotId: from.ID, ToSnapshotId: to.ID, Changes: changes})
	}
	if err := send(nil); err != nil {
		return err
	}
	viewers, err := p.openViewers(ctx, session, from, to)
	if err != nil {
		return err
	}
	walk := &guestv1.WalkFilesRequest{Location: &coppicev1.Location{Path: "/"}, AfterPath: req.GetAfterPath()}
	if req.GetLocation() != nil {
		walk.Location = withDefaultUser(req.GetLocation(), session)
	}
	found, err := diff.Compare(ctx, tree{viewers[0], walk}, tree{viewers[1], walk}, send)
	if err == nil && !found && len(req.GetAfterPath()) == 0 {
		return status.Errorf(codes.NotFound, "%q is on the disk at neither point", walk.GetLocation().GetPath())
	}
	return err
}

// tree implements diff.Tree with a viewer.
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
