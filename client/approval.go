package client

import (
	"context"
	"iter"

	"google.golang.org/grpc/metadata"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// approvalHeader is the response header that names the approval a call is waiting for.
const approvalHeader = "coppice-approval"

type onHeldKey struct{}

// OnHeld returns a context whose calls pass notify the id of any approval that they wait for.
// notify runs on the connection's reader, so it must not block or make calls.
func OnHeld(ctx context.Context, notify func(approvalID string)) context.Context {
	return context.WithValue(ctx, onHeldKey{}, notify)
}

func noticeHold(ctx context.Context, header metadata.MD) {
	if notify, ok := ctx.Value(onHeldKey{}).(func(string)); ok && len(header[approvalHeader]) > 0 {
		notify(header[approvalHeader][0])
	}
}

// WatchApprovals yields each approval of a session, or of all sessions for "", when it becomes
// pending and when it stops being pending. After an outage, it yields the pending ones again.
func (c *Client) WatchApprovals(ctx context.Context, session string) iter.Seq2[*coppicev1.Approval, error] {
	return func(yield func(*coppicev1.Approval, error) bool) {
		err := c.withRetries(ctx, func(ctx context.Context, progressed func()) error {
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
