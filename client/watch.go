package client

import (
	"context"
	"crypto/rand"
	"sync"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// WatchDirectory calls visit with nil once the watch has begun, and then with each
// change, across restarts of the services, until ctx ends or visit fails.
func (c *Client) WatchDirectory(ctx context.Context, session string, location *coppicev1.Location, recursive bool, visit func(*coppicev1.FileEvent) error) error {
	return c.NewWatch(session, location, recursive).Follow(ctx, visit)
}

// Watch is a watch of a directory that other goroutines can wait for.
type Watch struct {
	client  *Client
	request *coppicev1.WatchDirectoryRequest

	mu      sync.Mutex
	visited uint64
	// advanced is closed and replaced whenever visited grows. It is nil once Follow has returned.
	advanced chan struct{}
}

// NewWatch returns a watch, which begins with Follow.
func (c *Client) NewWatch(session string, location *coppicev1.Location, recursive bool) *Watch {
	request := &coppicev1.WatchDirectoryRequest{RequestId: rand.Text(), Session: session, Location: location, Recursive: recursive}
	return &Watch{client: c, request: request, advanced: make(chan struct{})}
}

// Follow does what WatchDirectory does. Call it once.
func (w *Watch) Follow(ctx context.Context, visit func(*coppicev1.FileEvent) error) error {
	defer w.advance(0, nil)
	return w.client.withRetries(ctx, func(ctx context.Context, progressed func()) error {
		stream, err := w.client.Files.WatchDirectory(ctx, w.request)
		for err == nil {
			var response *coppicev1.WatchDirectoryResponse
			if response, err = stream.Recv(); err != nil {
				break
			}
			progressed()
			if response.GetEvent() != nil || w.request.GetEpoch() == 0 {
				if err := visit(response.GetEvent()); err != nil {
					return callerError{err}
				}
			}
			w.request.Offset, w.request.Epoch = response.GetOffset(), response.GetEpoch()
			w.advance(response.GetOffset(), make(chan struct{}))
		}
		return err
	})
}

func (w *Watch) advance(offset uint64, next chan struct{}) {
	w.mu.Lock()
	defer w.mu.Unlock()
	close(w.advanced)
	w.visited, w.advanced = offset, next
}

// Flush returns once Follow has visited every change from before the call, or has returned. The
// watch must have begun.
func (w *Watch) Flush(ctx context.Context) error {
	flushed, err := w.client.Files.FlushWatch(ctx, &coppicev1.FlushWatchRequest{Session: w.request.GetSession(), WatchRequestId: w.request.GetRequestId()})
	for err == nil {
		w.mu.Lock()
		visited, advanced := w.visited, w.advanced
		w.mu.Unlock()
		if advanced == nil || visited >= flushed.GetOffset() {
			break
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}
