package client

import (
	"cmp"
	"context"
	"errors"
	"io"

	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/filename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Diff calls use with each page of the changes between two points. It resumes after
// an outage.
func (c *Client) Diff(ctx context.Context, request *coppicev1.DiffFilesRequest, use func(*coppicev1.DiffFilesResponse) error) error {
	request = proto.CloneOf(request)
	return c.withRetries(ctx, func(ctx context.Context, progressed func()) error {
		stream, err := c.Files.DiffFiles(ctx, request)
		if err != nil {
			return err
		}
		for {
			page, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			request.FromSnapshot, request.ToSnapshot = page.GetFromSnapshotId(), page.GetToSnapshotId()
			if len(page.GetChanges()) == 0 {
				continue
			}
			progressed()
			request.AfterPath = []byte(PathOf(page.GetChanges()[len(page.GetChanges())-1]))
			if err := use(page); err != nil {
				return callerError{err}
			}
		}
	})
}

// PathOf is the exact path of a change, which need not be UTF-8.
func PathOf(change *coppicev1.FileChange) string {
	return filename.FromMessage(cmp.Or(change.GetAfter(), change.GetBefore()))
}
