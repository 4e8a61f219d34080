package envd

import (
	"context"
	"crypto/rand"
	"path"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	envdv1 "github.com/coppice/coppice/proto/coppice/envd/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// unpolledFor is how long a polled watch survives without a poll.
	unpolledFor = time.Hour
	// maxWatchers is per sandbox. The guest has the same limit, but cannot be trusted to enforce
	// it.
	maxWatchers = 256
)

// follow calls visit with nil once the watch has begun, and then with each change.
func (s *Server) follow(ctx context.Context, c call, request *envdv1.WatchRequest, visit func(*envdv1.Change) error) error {
	return s.api.WatchDirectory(ctx, c.GetId(), c.locate(request.GetPath()), request.GetRecursive(), func(event *coppicev1.FileEvent) error {
		if event == nil {
			return visit(nil)
		}
		change := &envdv1.Change{Name: event.GetName(), Type: envdv1.EventType(event.GetType())}
		if gone := change.GetType() == envdv1.EventType_EVENT_TYPE_REMOVE || change.GetType() == envdv1.EventType_EVENT_TYPE_RENAME; request.GetIncludeEntry() && !gone {
			found, _ := s.stat(ctx, c, &envdv1.PathRequest{Path: path.Join(request.GetPath(), event.GetName())})
			change.Entry = found.GetEntry()
		}
		return visit(change)
	})
}

func (s *Server) watch(ctx context.Context, c call, request *envdv1.WatchRequest, out *sender[envdv1.WatchResponse]) error {
	keepalive := &envdv1.WatchResponse{Keepalive: &envdv1.Empty{}}
	return s.follow(ctx, c, request, func(change *envdv1.Change) error {
		if change == nil {
			return out.send(&envdv1.WatchResponse{Start: &envdv1.Empty{}}, keepalive)
		}
		return out.send(&envdv1.WatchResponse{Filesystem: change}, keepalive)
	})
}

// watchers holds the watches that SDKs poll.
type watchers struct {
	mu   sync.Mutex
	byID map[string]*watcher
}

type watcher struct {
	session  string
	expiry   *time.Timer
	stop     func()
	changes  []*envdv1.Change
	buffered counter
	ended    error
}

// register adds a watch that has started. The caller must hold mu.
func (all *watchers) register(id string, w *watcher) error {
	count := 0
	for _, other := range all.byID {
		if other.session == w.session {
			count++
		}
	}
	if count >= maxWatchers {
		return status.Errorf(codes.ResourceExhausted, "the sandbox has %d watches, which is the limit: stop some", maxWatchers)
	}
	all.byID[id], w.expiry = w, time.AfterFunc(unpolledFor, w.stop)
	return nil
}

// buffer keeps a change for the next poll.
func (w *watcher) buffer(change *envdv1.Change) error {
	if !w.buffered.add(change, len(change.GetEntry().GetMetadata())) {
		return status.Errorf(codes.ResourceExhausted, "the watch has ended, since over %s were not fetched", unpolledLimit)
	}
	w.changes = append(w.changes, change)
	return nil
}

func (s *Server) createWatcher(ctx context.Context, c call, request *envdv1.WatchRequest) (*envdv1.Watcher, error) {
	watchCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	id, all, begun := rand.Text(), &s.watchers, make(chan error, 2)
	w := &watcher{session: c.GetId(), buffered: counter{limit: unpolledLimit}, stop: func() {
		cancel()
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.byID, id)
	}}
	go func() {
		err := s.follow(watchCtx, c, request, func(change *envdv1.Change) error {
			all.mu.Lock()
			defer all.mu.Unlock()
			if change != nil {
				return w.buffer(change)
			}
			err := all.register(id, w)
			begun <- err
			return err
		})
		all.mu.Lock()
		defer all.mu.Unlock()
		w.ended = err
		begun <- err
	}()
	defer context.AfterFunc(ctx, cancel)()
	return &envdv1.Watcher{WatcherId: id}, <-begun
}

func (s *Server) findWatcher(c call, id string) (*watcher, error) {
	s.watchers.mu.Lock()
	defer s.watchers.mu.Unlock()
	if w := s.watchers.byID[id]; w != nil && w.session == c.GetId() {
		return w, nil
	}
	return nil, status.Error(codes.NotFound, "the watch has ended, or is on another edge: start a new one")
}

func (s *Server) pollWatcher(_ context.Context, c call, request *envdv1.Watcher) (*envdv1.ChangesResponse, error) {
	w, err := s.findWatcher(c, request.GetWatcherId())
	if err != nil {
		return nil, err
	}
	s.watchers.mu.Lock()
	defer s.watchers.mu.Unlock()
	w.expiry.Reset(unpolledFor)
	response := &envdv1.ChangesResponse{Events: w.changes}
	if w.changes, w.buffered = nil, (counter{limit: unpolledLimit}); len(response.GetEvents()) == 0 {
		err = w.ended
	}
	return response, err
}

func (s *Server) removeWatcher(_ context.Context, c call, request *envdv1.Watcher) (*envdv1.Empty, error) {
	w, err := s.findWatcher(c, request.GetWatcherId())
	if err == nil {
		w.expiry.Stop()
		w.stop()
	}
	return &envdv1.Empty{}, err
}
