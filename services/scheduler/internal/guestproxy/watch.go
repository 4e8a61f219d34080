package guestproxy

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// maxFileEvent has room for the longest path, even if every byte is replaced as invalid UTF-8.
const maxFileEvent = 16 << 10

// WatchDirectory streams the changes in a directory.
func (p *Proxy) WatchDirectory(call Call, req *coppicev1.WatchDirectoryRequest, stream grpc.ServerStreamingServer[coppicev1.WatchDirectoryResponse]) error {
	ctx, id, offset := stream.Context(), ids.Transfer.For(req.GetRequestId()), req.GetOffset()
	g := p.guestFor(call, req)
	g.epoch = req.GetEpoch()
	// A resumed watch is not opened again: if it had closed, that would hide the changes it missed.
	if req.GetEpoch() == 0 {
		open := &guestv1.OpenWatchRequest{Id: id, Location: req.GetLocation(), Recursive: req.GetRecursive()}
		if _, err := invoke(ctx, g, guestv1.WorkServiceClient.OpenWatch, open); err != nil {
			return err
		}
	}
	g.passive = true
	send := func(event *coppicev1.FileEvent) error {
		return stream.Send(&coppicev1.WatchDirectoryResponse{Event: event, Offset: offset, Epoch: g.epoch})
	}
	var pending []byte
	err := send(nil)
	if err == nil {
		err = g.readOutput(ctx, &guestv1.ReadOutputRequest{Id: id, Cursor: &coppicev1.Cursor{StdoutOffset: offset}}, func(output *coppicev1.Output) error {
			for pending = append(pending, output.GetStdout()...); ; {
				encoded, n := protowire.ConsumeBytes(pending)
				if n < 0 && len(pending) < maxFileEvent {
					return nil
				}
				event := &coppicev1.FileEvent{}
				if n < 0 || n > maxFileEvent || proto.Unmarshal(encoded, event) != nil {
					return status.Error(codes.DataLoss, "the sandbox's guest daemon sent a malformed file event")
				}
				pending, offset = pending[n:], offset+uint64(n)
				if err := send(event); err != nil {
					return err
				}
			}
		})
	}
	if status.Code(err) == codes.NotFound && req.GetEpoch() != 0 {
		return status.Error(codes.Aborted, "the watch was closed when its connection dropped, or its session was deleted: watch the directory again")
	}
	// Callers end a watch by disconnecting, and a guest allows only a few, so close it now.
	if status.Code(err) != codes.Unavailable {
		g.closeTransfer(ctx, id)
	}
	return err
}

// FlushWatch asks where a watch's earlier changes end. A sleeping session makes none.
func (p *Proxy) FlushWatch(ctx context.Context, call Call, req *coppicev1.FlushWatchRequest) (*coppicev1.FlushWatchResponse, error) {
	if !isRunning(call.Session) {
		return &coppicev1.FlushWatchResponse{}, nil
	}
	g := p.guest(call, req.GetSession())
	g.passive = true
	flushed, err := invoke(ctx, g, guestv1.WorkServiceClient.FlushWatch, &guestv1.FlushWatchRequest{Id: ids.Transfer.For(req.GetWatchRequestId())})
	return &coppicev1.FlushWatchResponse{Offset: flushed.GetOffset()}, err
}
