package audit

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

var errNotWritten = status.Error(codes.Aborted, "the batch stopped before this file was written")

type batch struct {
	request   *coppicev1.WriteFilesRequest
	decisions []*coppicev1.Decision
}

// SetBatch gives each file of a request a record of its own. decisions is empty, or has one for each.
func (c *Call) SetBatch(request *coppicev1.WriteFilesRequest, decisions []*coppicev1.Decision) {
	c.batch = &batch{request, decisions}
}

func (c *Call) finishBatch(ctx context.Context, response any, err error) {
	written, _ := response.(*coppicev1.WriteFilesResponse)
	for i, file := range c.batch.request.GetFiles() {
		c.target = nil
		c.target.add("path", file.GetPath())
		if user := c.batch.request.GetUser(); user != "" {
			c.target.add("user", user)
		}
		if i < len(c.batch.decisions) {
			c.decision = c.batch.decisions[i]
		}
		if i == len(written.GetPaths()) && err == nil {
			err = errNotWritten
		}
		c.finish(ctx, nil, err)
	}
}
