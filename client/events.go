package client

import (
	"context"
	"errors"
	"io"
	"iter"
	"time"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// settledAfter is how long a stream without messages must stay open for an outage to count as over.
const settledAfter = 5 * time.Second

// WatchEvents yields each event once, oldest first, across outages. With
// request.Follow it goes on until ctx ends.
func (c *Client) WatchEvents(ctx context.Context, request *coppicev1.WatchEventsRequest) iter.Seq2[*coppicev1.Event, error] {
	return func(yield func(*coppicev1.Event, error) bool) {
		after := request.GetAfter()
		err := c.withRetries(ctx, func(ctx context.Context, progressed func()) error {
			stream, err := c.Events.WatchEvents(ctx, withField(request, "after", after))
			if err != nil {
				return err
			}
			for opened := time.Now(); ; {
				response, err := stream.Recv()
				if err == nil || request.GetFollow() && time.Since(opened) > settledAfter {
					progressed()
				}
				if errors.Is(err, io.EOF) {
					return nil
				} else if err != nil {
					return err
				}
				after = response.GetEvent().GetCursor()
				if !yield(response.GetEvent(), nil) {
					return nil
				}
			}
		})
		if err != nil {
			yield(nil, err)
		}
	}
}
