// Package inject puts secrets into a session's requests, where its placeholders
// stand at their bound positions, and takes them out of the responses.
package inject

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/placeholder"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// patience is how long requests wait for the credentials service.
	patience = 5 * time.Second
	// The pause before watching again doubles from the first of these to the second.
	minRetry, maxRetry = 50 * time.Millisecond, time.Second
)

// Clients are the services that a Session uses.
type Clients struct {
	Grants credentialsv1.GrantServiceClient
	Notes  gatewayv1.NoteServiceClient
}

// Session holds the secrets of one sandbox.
type Session struct {
	clients   Clients
	subject   *credentialsv1.Subject
	changed   func()
	ctx       context.Context
	cancel    context.CancelFunc
	watchlist *watchlist
	jar       jar

	mu     sync.Mutex
	view   *view
	expiry *time.Timer
}

// view is what is known of the grants at one time.
type view struct {
	grants   []*grant
	known    bool          // The service has answered at some time.
	live     bool          // It would tell of a change.
	since    time.Time     // When this view began.
	replaced chan struct{} // Closed when it ends.
}

// New watches the secrets of the given names until Close. It calls changed, from
// another goroutine, when they have changed or one has expired.
func New(clients Clients, subject *credentialsv1.Subject, names []string, changed func()) *Session {
	return (&Session{clients: clients, changed: changed, watchlist: &watchlist{}}).Successor(subject, names)
}

// Successor is a Session for other secrets of the same sandbox, to be closed by
// itself. It goes on scrubbing the earlier values, which their hosts still know.
func (s *Session) Successor(subject *credentialsv1.Subject, names []string) *Session {
	next := &Session{clients: s.clients, subject: subject, changed: s.changed, watchlist: s.watchlist}
	next.ctx, next.cancel = context.WithCancel(context.Background())
	next.jar = jar{notes: notes{next.ctx, s.clients.Notes, subject}, watchlist: s.watchlist}
	idle := len(names) == 0
	next.view = &view{known: idle, live: idle, since: time.Now(), replaced: make(chan struct{})}
	if !idle {
		go next.watch(names)
	}
	return next
}

// Close ends the watch. Nothing more is injected, and responses under way are
// scrubbed to their end.
func (s *Session) Close() {
	s.cancel()
	s.lose()
}

// Bindings are the places where the secrets that have not expired may go.
func (s *Session) Bindings(ctx context.Context) []*coppicev1.Binding {
	var bindings []*coppicev1.Binding
	for _, g := range s.known(ctx) {
		if !g.expired() {
			bindings = append(bindings, g.GetBindings()...)
		}
	}
	return bindings
}

// Expired tells of a secret that would allow a host if it had not expired.
func (s *Session) Expired(ctx context.Context, host string) *Refusal {
	for _, g := range s.known(ctx) {
		if g.expired() && slices.ContainsFunc(g.hosts(), func(pattern string) bool { return hostMatches(pattern, host) }) {
			return expired(g)
		}
	}
	return nil
}

// known are the grants as last heard of.
func (s *Session) known(ctx context.Context) []*grant {
	return s.await(ctx, func(v *view) bool { return v.known }).grants
}

// await returns the view once it is ready, or as it is when patience has run out.
// That is counted from when the view began, so that a long outage slows nothing.
func (s *Session) await(ctx context.Context, ready func(*view) bool) *view {
	for {
		s.mu.Lock()
		v := s.view
		s.mu.Unlock()
		if ready(v) {
			return v
		}
		select {
		case <-v.replaced:
			continue
		case <-time.After(patience - time.Since(v.since)):
		case <-ctx.Done():
		case <-s.ctx.Done():
		}
		return v
	}
}

func (s *Session) watch(names []string) {
	request := &credentialsv1.WatchGrantsRequest{Subject: s.subject, Names: names}
	stopFallback := func() {}
	defer func() { stopFallback() }()
	for pause := minRetry; ; pause = min(2*pause, maxRetry) {
		stream, err := s.clients.Grants.WatchGrants(s.ctx, request, grpc.WaitForReady(true))
		for err == nil {
			var answer *credentialsv1.WatchGrantsResponse
			if answer, err = stream.Recv(); err == nil {
				pause = minRetry
				stopFallback()
				s.accept(answer.GetGrants())
			}
		}
		if s.lose() {
			fallback, stop := context.WithCancel(s.ctx)
			stopFallback = stop
			go s.watchRevocations(fallback, names)
		}
		select {
		case <-s.ctx.Done():
			return
		case <-time.After(pause):
		}
		if pause == minRetry {
			slog.Warn("lost sight of a session's secrets", "session", s.subject.GetSessionId(), "error", err)
		}
	}
}

func (s *Session) accept(granted []*credentialsv1.Grant) {
	var grants []*grant
	for _, g := range granted {
		secret := g.GetSecret()
		next := &grant{secret, string(g.GetValue()), placeholder.For(s.subject.GetLineageId(), secret.GetName())}
		s.watchlist.add("secret/"+secret.GetName(), next.value, next.hosts()...)
		grants = append(grants, next)
	}
	s.mu.Lock()
	if s.ctx.Err() == nil {
		s.replace(&view{grants: grants, known: true, live: true})
	}
	s.mu.Unlock()
	s.announce()
}

// lose notes that changes are no longer heard of, and reports whether they were until now.
func (s *Session) lose() (wasLive bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if wasLive = s.view.live; wasLive {
		s.replace(&view{grants: s.view.grants, known: true})
	}
	if s.ctx.Err() != nil && s.expiry != nil {
		s.expiry.Stop()
	}
	return wasLive
}

func (s *Session) replace(next *view) {
	next.since, next.replaced = time.Now(), make(chan struct{})
	close(s.view.replaced)
	s.view = next
}

// announce calls changed now, and again when the next secret expires.
func (s *Session) announce() {
	s.mu.Lock()
	if s.expiry != nil {
		s.expiry.Stop()
	}
	var next time.Time
	for _, g := range s.view.grants {
		if at := g.GetExpireTime(); at != nil && !g.expired() && (next.IsZero() || at.AsTime().Before(next)) {
			next = at.AsTime()
		}
	}
	open := s.ctx.Err() == nil
	if open && !next.IsZero() {
		s.expiry = time.AfterFunc(time.Until(next), s.announce)
	}
	s.mu.Unlock()
	if open && s.changed != nil {
		s.changed()
	}
}
