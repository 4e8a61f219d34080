package client

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// KeepAlive keeps an ephemeral session from being deleted, across outages of any length.
// It returns when ctx ends, the session is gone or the call is refused.
func (c *Client) KeepAlive(ctx context.Context, session string) error {
	for {
		stream, err := c.Sessions.KeepSessionAlive(ctx, &coppicev1.KeepSessionAliveRequest{Session: session})
		for err == nil {
			_, err = stream.Recv()
		}
		if status.Code(err) != codes.Unavailable {
			return err
		}
		select {
		case <-time.After(maxDelay):
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
	}
}
