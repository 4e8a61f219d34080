package guestproxy

import (
	"context"

	"al.essio.dev/pkg/shellescape"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// StatFile describes a file.
func (p *Proxy) StatFile(ctx context.Context, call Call, req *coppicev1.StatFileRequest) (*coppicev1.StatFileResponse, error) {
	var reply *guestv1.StatFileResponse
	_, err := p.readFiles(ctx, call, req, 0, func(g *guest, location *coppicev1.Location) (err error) {
		reply, err = invoke(ctx, g, guestv1.WorkServiceClient.StatFile, &guestv1.StatFileRequest{Location: location, FollowLink: req.GetFollowLink(), Attributes: req.GetAttributes()})
		return err
	})
	return &coppicev1.StatFileResponse{File: reply.GetFile()}, err
}

// ListDirectory returns a page of a directory's entries. The request must have a page size.
func (p *Proxy) ListDirectory(ctx context.Context, call Call, req *coppicev1.ListDirectoryRequest) (*coppicev1.ListDirectoryResponse, error) {
	var reply *guestv1.ListDirectoryResponse
	_, err := p.readFiles(ctx, call, req, 0, func(g *guest, location *coppicev1.Location) (err error) {
		reply, err = invoke(ctx, g, guestv1.WorkServiceClient.ListDirectory,
			&guestv1.ListDirectoryRequest{Location: location, PageSize: req.GetPageSize(), PageToken: req.GetPageToken(), Attributes: req.GetAttributes()})
		return err
	})
	return &coppicev1.ListDirectoryResponse{Files: reply.GetFiles(), NextPageToken: reply.GetNextPageToken()}, err
}

// beforeFileChange lets a file call be undone on its own, as a command can be.
func (g *guest) beforeFileChange(ctx context.Context, words ...string) error {
	return g.saveUndoPoint(ctx, "(file call) "+shellescape.QuoteCommand(words), false)
}

// MakeDirectory creates a directory.
func (p *Proxy) MakeDirectory(ctx context.Context, call Call, req *coppicev1.MakeDirectoryRequest) (*coppicev1.MakeDirectoryResponse, error) {
	g := p.guestFor(call, req)
	if err := g.beforeFileChange(ctx, "mkdir", req.GetLocation().GetPath()); err != nil {
		return nil, err
	}
	reply, err := invoke(ctx, g, guestv1.WorkServiceClient.MakeDirectory,
		&guestv1.MakeDirectoryRequest{CallId: ids.Call.For(req.GetRequestId()), Location: req.GetLocation()})
	return &coppicev1.MakeDirectoryResponse{File: reply.GetFile(), Created: reply.GetCreated()}, err
}

// MoveFile renames a file or a directory.
func (p *Proxy) MoveFile(ctx context.Context, call Call, req *coppicev1.MoveFileRequest) (*coppicev1.MoveFileResponse, error) {
	g := p.guestFor(call, req)
	if err := g.beforeFileChange(ctx, "mv", req.GetLocation().GetPath(), req.GetDestination()); err != nil {
		return nil, err
	}
	reply, err := invoke(ctx, g, guestv1.WorkServiceClient.MoveFile,
		&guestv1.MoveFileRequest{CallId: ids.Call.For(req.GetRequestId()), Location: req.GetLocation(), Destination: req.GetDestination()})
	return &coppicev1.MoveFileResponse{File: reply.GetFile()}, err
}

// RemoveFile removes a file or a directory.
func (p *Proxy) RemoveFile(ctx context.Context, call Call, req *coppicev1.RemoveFileRequest) (*coppicev1.RemoveFileResponse, error) {
	g := p.guestFor(call, req)
	if err := g.beforeFileChange(ctx, "rm", req.GetLocation().GetPath()); err != nil {
		return nil, err
	}
	_, err := invoke(ctx, g, guestv1.WorkServiceClient.RemoveFile,
		&guestv1.RemoveFileRequest{CallId: ids.Call.For(req.GetRequestId()), Location: req.GetLocation(), Recursive: req.GetRecursive()})
	return &coppicev1.RemoveFileResponse{}, err
}

// ReadFile streams a file, or a directory as an archive.
func (p *Proxy) ReadFile(call Call, req *coppicev1.ReadFileRequest, stream grpc.ServerStreamingServer[coppicev1.ReadFileResponse]) error {
	ctx, id := stream.Context(), ids.Transfer.For(req.GetRequestId())
	g, err := p.readFiles(ctx, call, req, req.GetEpoch(), func(g *guest, location *coppicev1.Location) error {
		open := &guestv1.OpenDownloadRequest{Id: id, Location: location, Archive: req.GetArchive(), Exact: req.GetExact(), Offset: req.GetOffset()}
		_, err := invoke(ctx, g, guestv1.WorkServiceClient.OpenDownload, open)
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
	err = g.readOutput(ctx, read, func(output *coppicev1.Output) error {
		if output.GetStdout() == nil {
			return status.Error(codes.DataLoss, "the sandbox no longer holds the transfer's data at this offset: start the transfer again")
		}
		return stream.Send(&coppicev1.ReadFileResponse{Data: output.GetStdout(), Epoch: g.epoch, SnapshotId: snapshotID})
	})
	return g.endTransfer(ctx, id, req.GetRequestId(), err)
}

// WriteFile uploads a file or an archive. req is the stream's first request, which has the header.
func (p *Proxy) WriteFile(call Call, req *coppicev1.WriteFileRequest, stream grpc.BidiStreamingServer[coppicev1.WriteFileRequest, coppicev1.WriteFileResponse]) error {
	header := req.GetHeader()
	ctx, g, id := stream.Context(), p.guestFor(call, header), ids.Transfer.For(header.GetRequestId())
	// A header with an epoch resumes an upload, which already has its undo point.
	if g.epoch = header.GetEpoch(); g.epoch == 0 {
		if err := g.beforeFileChange(ctx, "write", header.GetLocation().GetPath()); err != nil {
			return err
		}
	}
	open := &guestv1.OpenUploadRequest{
		Id: id, Location: header.GetLocation(), Archive: header.GetArchive(), Exact: header.GetExact(), Mode: header.Mode, Attributes: header.GetAttributes(),
	}
	if _, err := invoke(ctx, g, guestv1.WorkServiceClient.OpenUpload, open); err != nil {
		return err
	}
	if err := g.upload(id, req, stream); err != nil {
		return g.endTransfer(ctx, id, header.GetRequestId(), err)
	}
	// The transfer is left open, so that the guest recognises a retry and changes nothing.
	return nil
}

// CloseTransfer frees a transfer if call.Session is running, and otherwise does nothing.
func (p *Proxy) CloseTransfer(ctx context.Context, call Call, req *coppicev1.CloseTransferRequest) error {
	if !isRunning(call.Session) {
		return nil
	}
	g := p.guest(call, req.GetSession())
	g.passive = true
	_, err := invoke(ctx, g, guestv1.WorkServiceClient.CloseTransfer, &guestv1.CloseTransferRequest{Id: ids.Transfer.For(req.GetTransferRequestId())})
	return err
}

// endTransfer frees a transfer that ended with err, unless its caller may resume it.
func (g *guest) endTransfer(ctx context.Context, id, requestID string, err error) error {
	if interrupted := ctx.Err() != nil || status.Code(err) == codes.Unavailable; !interrupted || requestID == "" {
		g.closeTransfer(ctx, id)
	}
	return err
}
