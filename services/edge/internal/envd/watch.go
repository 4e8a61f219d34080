package envd

import (
	"context"
	"crypto/rand"
	"path"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	envdv1 "github.com/coppice/coppice/proto/coppice/envd/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// unpolledFor is how long a polled watch survives without a poll.
	unpolledFor = time.Hour
	// maxWatchers is per sandbox. The guest has the same limit, but cannot be trusted to enforce
	// it.
	maxWatchers = 256
	flushTime   = 2 * time.Second
)

func (s *Server) newWatch(c call, request *envdv1.WatchRequest) *client.Watch {
	return s.api.NewWatch(c.GetId(), c.locate(request.GetPath()), request.GetRecursive())
}

// follow calls visit with nil once the watch has begun, and then with each change.
func (s *Server) follow(ctx context.Context, c call, watch *client.Watch, request *envdv1.WatchRequest, visit func(*envdv1.Change) error) error {
	return watch.Follow(ctx, func(event *coppicev1.FileEvent) error {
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
	watch := s.newWatch(c, request)
	defer s.watchers.removeStreamed(c.GetId(), watch)
	return s.follow(ctx, c, watch, request, func(change *envdv1.Change) error {
		if change == nil {
			s.watchers.addStreamed(c.GetId(), watch)
			return out.send(&envdv1.WatchResponse{Start: &envdv1.Empty{}}, keepalive)
		}
		return out.send(&envdv1.WatchResponse{Filesystem: change}, keepalive)
	})
}

// flush waits until watches have passed on every earlier change. A watch that fails says so itself,
// and one whose reader is slow must not hold up the caller.
func flush(ctx context.Context, watches ...*client.Watch) {
	ctx, cancel := context.WithTimeout(ctx, flushTime)
	defer cancel()
	var flushing sync.WaitGroup
	for _, watch := range watches {
		flushing.Go(func() { _ = watch.Flush(ctx) })
	}
	flushing.Wait()
}

// flushStreamed sends a call's changes to the sandbox's streams before the call returns. Watches
// that are polled are flushed at each poll.
func (s *Server) flushStreamed(ctx context.Context, c call) {
	s.watchers.mu.Lock()
	watches := slices.Clone(s.watchers.streamed[c.GetId()])
	s.watchers.mu.Unlock()
	flush(ctx, watches...)
}

// flushing adds flushStreamed to a call that changes files.
func flushing[Request, Response any](s *Server, do func(context.Context, call, *Request) (*Response, error)) func(context.Context, call, *Request) (*Response, error) {
	return func(ctx context.Context, c call, request *Request) (*Response, error) {
		defer s.flushStreamed(ctx, c)
		return do(ctx, c, request)
	}
}

// watchers holds the watches that have begun.
type watchers struct {
	mu sync.Mutex
	// byID has those that SDKs poll, and streamed the others, by session.
	byID     map[string]*watcher
	streamed map[string][]*client.Watch
}

func (all *watchers) addStreamed(session string, watch *client.Watch) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.streamed[session] = append(all.streamed[session], watch)
}

func (all *watchers) removeStreamed(session string, watch *client.Watch) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.streamed[session] = slices.DeleteFunc(all.streamed[session], func(other *client.Watch) bool { return other == watch }); len(all.streamed[session]) == 0 {
		delete(all.streamed, session)
	}
}

type watcher struct {
	session  string
	watch    *client.Watch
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
	w := &watcher{session: c.GetId(), watch: s.newWatch(c, request), buffered: counter{limit: unpolledLimit}, stop: func() {
		cancel()
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.byID, id)
	}}
	go func() {
		err := s.follow(watchCtx, c, w.watch, request, func(change *envdv1.Change) error {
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

func (s *Server) pollWatcher(ctx context.Context, c call, request *envdv1.Watcher) (*envdv1.ChangesResponse, error) {
	w, err := s.findWatcher(c, request.GetWatcherId())
	if err != nil {
		return nil, err
	}
	flush(ctx, w.watch)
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
