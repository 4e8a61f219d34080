package api

import (
	"context"
	"errors"
	"io"

	"al.essio.dev/pkg/shellescape"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

type files struct {
	coppicev1.UnimplementedFileServiceServer
	*Backend
}

func (f files) StatFile(ctx context.Context, req *coppicev1.StatFileRequest) (*coppicev1.StatFileResponse, error) {
	var reply *guestv1.StatFileResponse
	_, err := f.readFiles(ctx, req, 0, func(g *guest, location *coppicev1.Location) (err error) {
		reply, err = ask(ctx, g, guestv1.WorkServiceClient.StatFile, &guestv1.StatFileRequest{Location: location, FollowLink: req.GetFollowLink(), Attributes: req.GetAttributes()})
		return err
	})
	return &coppicev1.StatFileResponse{File: reply.GetFile()}, err
}

func (f files) ListDirectory(ctx context.Context, req *coppicev1.ListDirectoryRequest) (*coppicev1.ListDirectoryResponse, error) {
	var reply *guestv1.ListDirectoryResponse
	_, err := f.readFiles(ctx, req, 0, func(g *guest, location *coppicev1.Location) (err error) {
		reply, err = ask(ctx, g, guestv1.WorkServiceClient.ListDirectory,
			&guestv1.ListDirectoryRequest{Location: location, PageSize: uint32(pageSize(req)), PageToken: req.GetPageToken(), Attributes: req.GetAttributes()})
		return err
	})
	return &coppicev1.ListDirectoryResponse{Files: reply.GetFiles(), NextPageToken: reply.GetNextPageToken()}, err
}

// beforeChange makes a file call a step of its own to undo, as a command is.
func (f files) beforeChange(ctx context.Context, req interface {
	GetRequestId() string
	GetSession() string
}, words ...string,
) error {
	return f.beforeCommand(ctx, req.GetSession(), req.GetRequestId(), "(file call) "+shellescape.QuoteCommand(words), false)
}

func (f files) MakeDirectory(ctx context.Context, req *coppicev1.MakeDirectoryRequest) (*coppicev1.MakeDirectoryResponse, error) {
	if err := f.beforeChange(ctx, req, "mkdir", req.GetLocation().GetPath()); err != nil {
		return nil, err
	}
	reply, err := ask(ctx, f.guest(req.GetSession(), 0), guestv1.WorkServiceClient.MakeDirectory,
		&guestv1.MakeDirectoryRequest{CallId: ids.Call.For(req.GetRequestId()), Location: req.GetLocation()})
	return &coppicev1.MakeDirectoryResponse{File: reply.GetFile(), Created: reply.GetCreated()}, err
}

func (f files) MoveFile(ctx context.Context, req *coppicev1.MoveFileRequest) (*coppicev1.MoveFileResponse, error) {
	if err := f.beforeChange(ctx, req, "mv", req.GetLocation().GetPath(), req.GetDestination()); err != nil {
		return nil, err
	}
	reply, err := ask(ctx, f.guest(req.GetSession(), 0), guestv1.WorkServiceClient.MoveFile,
		&guestv1.MoveFileRequest{CallId: ids.Call.For(req.GetRequestId()), Location: req.GetLocation(), Destination: req.GetDestination()})
	return &coppicev1.MoveFileResponse{File: reply.GetFile()}, err
}

func (f files) RemoveFile(ctx context.Context, req *coppicev1.RemoveFileRequest) (*coppicev1.RemoveFileResponse, error) {
	if err := f.beforeChange(ctx, req, "rm", req.GetLocation().GetPath()); err != nil {
		return nil, err
	}
	_, err := ask(ctx, f.guest(req.GetSession(), 0), guestv1.WorkServiceClient.RemoveFile,
		&guestv1.RemoveFileRequest{CallId: ids.Call.For(req.GetRequestId()), Location: req.GetLocation(), Recursive: req.GetRecursive()})
	return &coppicev1.RemoveFileResponse{}, err
}

func (f files) ReadFile(req *coppicev1.ReadFileRequest, stream grpc.ServerStreamingServer[coppicev1.ReadFileResponse]) error {
	ctx, id := stream.Context(), ids.Transfer.For(req.GetRequestId())
	g, err := f.readFiles(ctx, req, req.GetEpoch(), func(g *guest, location *coppicev1.Location) error {
		open := &guestv1.OpenDownloadRequest{Id: id, Location: location, Archive: req.GetArchive(), Exact: req.GetExact(), Offset: req.GetOffset()}
		_, err := ask(ctx, g, guestv1.WorkServiceClient.OpenDownload, open)
		return err
	})
	if err != nil {
		return err
	}
	var snapshotID string
	if g.viewer != nil {
		snapshotID = g.viewer.id
	}
	read := &guestv1.ReadOutputRequest{Id: id, Cursor: &coppicev1.Cursor{StdoutOffset: req.GetOffset()}}
	err = g.read(ctx, read, func(output *coppicev1.Output) error {
		if output.GetStdout() == nil {
			return status.Error(codes.DataLoss, "the sandbox no longer holds this part of the transfer: start it anew")
		}
		return stream.Send(&coppicev1.ReadFileResponse{Data: output.GetStdout(), Epoch: g.epoch, SnapshotId: snapshotID})
	})
	return g.endTransfer(ctx, id, req.GetRequestId(), err)
}

func (f files) WriteFile(stream grpc.BidiStreamingServer[coppicev1.WriteFileRequest, coppicev1.WriteFileResponse]) error {
	req, err := stream.Recv()
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	header := req.GetHeader()
	if header == nil {
		return status.Error(codes.InvalidArgument, "the first request of the stream needs a header")
	}
	ctx, g, id := stream.Context(), f.guest(header.GetSession(), header.GetEpoch()), ids.Transfer.For(header.GetRequestId())
	if header.GetEpoch() == 0 { // or else the transfer is being resumed
		if err := f.beforeChange(ctx, header, "write", header.GetLocation().GetPath()); err != nil {
			return err
		}
	}
	open := &guestv1.OpenUploadRequest{
		Id: id, Location: header.GetLocation(), Archive: header.GetArchive(), Exact: header.GetExact(), Mode: header.Mode, Attributes: header.GetAttributes(),
	}
	if _, err := ask(ctx, g, guestv1.WorkServiceClient.OpenUpload, open); err != nil {
		return err
	}
	if err := g.upload(id, req, stream); err != nil {
		return g.endTransfer(ctx, id, header.GetRequestId(), err)
	}
	// A finished upload stays known to the guest, so that a repeat changes nothing.
	return nil
}

func (g *guest) upload(id string, req *coppicev1.WriteFileRequest, stream grpc.BidiStreamingServer[coppicev1.WriteFileRequest, coppicev1.WriteFileResponse]) error {
	for {
		reply, err := ask(stream.Context(), g, guestv1.WorkServiceClient.WriteInput,
			&guestv1.WriteInputRequest{Id: id, Offset: &req.Offset, Data: req.GetData(), Close: req.GetLast()})
		if err != nil {
			return err
		}
		if err := stream.Send(&coppicev1.WriteFileResponse{Offset: reply.GetOffset(), Epoch: g.epoch}); err != nil || req.GetLast() {
			return err
		}
		if req, err = nextChunk(stream); errors.Is(err, io.EOF) {
			return status.Error(codes.InvalidArgument, "the stream ended before a request with `last`, so the transfer was dropped")
		} else if err != nil {
			return err
		}
	}
}

func (f files) CloseTransfer(ctx context.Context, req *coppicev1.CloseTransferRequest) (*coppicev1.CloseTransferResponse, error) {
	session, err := f.Store.Session(ctx, organisation(ctx), req.GetSession())
	if err == nil && session.GetState() == coppicev1.SessionState_SESSION_STATE_RUNNING {
		g := f.guest(session.GetId(), 0)
		g.passive = true
		_, err = ask(ctx, g, guestv1.WorkServiceClient.CloseTransfer, &guestv1.CloseTransferRequest{Id: ids.Transfer.For(req.GetTransferRequestId())})
	}
	return &coppicev1.CloseTransferResponse{}, err
}

// nextChunk is Recv, but returns once the call's key has ended, however long its caller is silent.
func nextChunk(stream grpc.BidiStreamingServer[coppicev1.WriteFileRequest, coppicev1.WriteFileResponse]) (*coppicev1.WriteFileRequest, error) {
	var req *coppicev1.WriteFileRequest
	received := make(chan error, 1)
	go func() {
		var err error
		req, err = stream.Recv()
		received <- err
	}()
	select {
	case err := <-received:
		return req, err
	case <-stream.Context().Done():
		return nil, status.FromContextError(stream.Context().Err()).Err()
	}
}

// endTransfer frees a transfer that ended with err, unless its caller may resume it.
func (g *guest) endTransfer(ctx context.Context, id, requestID string, err error) error {
	if cutOff := ctx.Err() != nil || status.Code(err) == codes.Unavailable; !cutOff || requestID == "" {
		g.closeTransfer(ctx, id)
	}
	return err
}
