package client

import (
	"context"
	"iter"

	"google.golang.org/grpc/metadata"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// approvalHeader is where a call that is held names its approval.
const approvalHeader = "coppice-approval"

type onHeldKey struct{}

// OnHeld has notify told the id of the approval that a call made with the context waits
// for. It is called from the connection's reader, and so must not block or make calls.
func OnHeld(ctx context.Context, notify func(approvalID string)) context.Context {
	return context.WithValue(ctx, onHeldKey{}, notify)
}

func noticeHold(ctx context.Context, header metadata.MD) {
	if notify, ok := ctx.Value(onHeldKey{}).(func(string)); ok && len(header[approvalHeader]) > 0 {
		notify(header[approvalHeader][0])
	}
}

// WatchApprovals yields a session's approvals, or for "" all, as they become pending and
// as they cease to be. After an outage, those that are pending come again.
func (c *Client) WatchApprovals(ctx context.Context, session string) iter.Seq2[*coppicev1.Approval, error] {
	return func(yield func(*coppicev1.Approval, error) bool) {
		err := c.repeat(ctx, func(ctx context.Context, progressed func()) error {
			stream, err := c.Approvals.WatchApprovals(ctx, &coppicev1.WatchApprovalsRequest{Session: session})
			if err != nil {
				return err
			}
			if header, _ := stream.Header(); header != nil {
				progressed()
			}
			for {
				response, err := stream.Recv()
				if err != nil || !yield(response.GetApproval(), nil) {
					return err
				}
			}
		})
		if err != nil {
			yield(nil, err)
		}
	}
}
