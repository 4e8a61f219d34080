package guestproxy

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/filebatch"
	"github.com/coppice/coppice/internal/ids"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// WriteFiles writes a batch of small files, which admission may have cut short.
func (p *Proxy) WriteFiles(ctx context.Context, call Call, req *coppicev1.WriteFilesRequest) (*coppicev1.WriteFilesResponse, error) {
	files := req.GetFiles()
	if size := filebatch.Size(files...); size > filebatch.MaxBytes {
		return nil, status.Errorf(codes.InvalidArgument, "the files and their paths have %d bytes, and the limit is %d: send fewer at once", size, filebatch.MaxBytes)
	}
	if len(files) == 0 {
		return &coppicev1.WriteFilesResponse{}, nil
	}
	g, words := p.guestFor(call, req), []string{"write", files[0].GetPath()}
	if len(files) > 1 {
		words = append(words, fmt.Sprintf("+%d", len(files)-1))
	}
	if err := g.beforeFileChange(ctx, words...); err != nil {
		return nil, err
	}
	reply, err := invoke(ctx, g, guestv1.WorkServiceClient.WriteFiles, &guestv1.WriteFilesRequest{
		CallId: ids.Call.For(req.GetRequestId()), User: req.GetUser(), Privileged: req.GetPrivileged(), Files: files, Attributes: req.GetAttributes(),
	})
	if status.Code(err) == codes.Unimplemented {
		err = nil // An older daemon takes files only by WriteFile.
	}
	paths := reply.GetPaths()
	return &coppicev1.WriteFilesResponse{Paths: paths[:min(len(paths), len(files))]}, err
}
