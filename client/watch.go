package client

import (
	"context"
	"crypto/rand"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// WatchDirectory calls visit with nil once the watch has begun, and then with each
// change, across restarts of the services, until ctx ends or visit fails.
func (c *Client) WatchDirectory(ctx context.Context, session string, location *coppicev1.Location, recursive bool, visit func(*coppicev1.FileEvent) error) error {
	request := &coppicev1.WatchDirectoryRequest{RequestId: rand.Text(), Session: session, Location: location, Recursive: recursive}
	return c.withRetries(ctx, func(ctx context.Context, progressed func()) error {
		stream, err := c.Files.WatchDirectory(ctx, request)
		for err == nil {
			var response *coppicev1.WatchDirectoryResponse
			if response, err = stream.Recv(); err != nil {
				break
			}
			progressed()
			if response.GetEvent() != nil || request.GetEpoch() == 0 {
				if err := visit(response.GetEvent()); err != nil {
					return callerError{err}
				}
			}
			request.Offset, request.Epoch = response.GetOffset(), response.GetEpoch()
		}
		return err
	})
}
