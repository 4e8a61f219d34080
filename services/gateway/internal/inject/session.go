// Package inject replaces a session's placeholders with secrets, where a request has them at their bound
// positions, and scrubs the secrets from responses.
package inject

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/placeholder"
	"github.com/coppice/coppice/internal/retry"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// serviceTimeout is how long a request waits for the credentials service or the scheduler.
	serviceTimeout = 5 * time.Second
	// The delay before a broken watch is restarted doubles from the first of these to the second.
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
	state  *grantState
	expiry *time.Timer
}

// grantState is an immutable snapshot of what is known about the grants.
type grantState struct {
	grants   []*grant
	known    bool          // The credentials service has answered at least once.
	live     bool          // The watch is connected, so the grants are up to date.
	since    time.Time     // When this state became current.
	replaced chan struct{} // Closed when it is replaced.
}

// New watches the secrets of the given names until Close. It calls changed, from
// another goroutine, when they have changed or one has expired.
func New(clients Clients, subject *credentialsv1.Subject, names []string, changed func()) *Session {
	return (&Session{clients: clients, changed: changed, watchlist: &watchlist{}}).WithSecrets(subject, names)
}

// WithSecrets returns a new Session for the same sandbox, which must be closed separately. It continues to
// scrub the earlier values, because their hosts still know them.
func (s *Session) WithSecrets(subject *credentialsv1.Subject, names []string) *Session {
	next := &Session{clients: s.clients, subject: subject, changed: s.changed, watchlist: s.watchlist}
	next.ctx, next.cancel = context.WithCancel(context.Background())
	next.jar = jar{notes: notes{next.ctx, s.clients.Notes, subject}, watchlist: s.watchlist}
	idle := len(names) == 0
	next.state = &grantState{known: idle, live: idle, since: time.Now(), replaced: make(chan struct{})}
	if !idle {
		go next.watch(names)
	}
	return next
}

// Close stops watching the secrets. Nothing more is injected, but responses in progress are scrubbed to
// their end.
func (s *Session) Close() {
	s.cancel()
	s.markStale()
}

// Bindings returns the bindings of the secrets that have not expired.
func (s *Session) Bindings(ctx context.Context) []*coppicev1.Binding {
	var bindings []*coppicev1.Binding
	for _, g := range s.knownGrants(ctx) {
		if !g.expired() {
			bindings = append(bindings, g.GetBindings()...)
		}
	}
	return bindings
}

// Expired returns a refusal if an expired secret would otherwise have allowed the host.
func (s *Session) Expired(ctx context.Context, host string) *Refusal {
	for _, g := range s.knownGrants(ctx) {
		if g.expired() && slices.ContainsFunc(g.hosts(), func(pattern string) bool { return hostMatches(pattern, host) }) {
			return expired(g)
		}
	}
	return nil
}

// knownGrants returns the latest known grants, which may be out of date.
func (s *Session) knownGrants(ctx context.Context) []*grant {
	return s.await(ctx, func(v *grantState) bool { return v.known }).grants
}

// await waits until the state is ready, or returns it as it is after serviceTimeout. The timeout counts
// from when the state became current, so a long outage does not slow every request.
func (s *Session) await(ctx context.Context, ready func(*grantState) bool) *grantState {
	for {
		s.mu.Lock()
		v := s.state
		s.mu.Unlock()
		if ready(v) {
			return v
		}
		select {
		case <-v.replaced:
			continue
		case <-time.After(serviceTimeout - time.Since(v.since)):
		case <-ctx.Done():
		case <-s.ctx.Done():
		}
		return v
	}
}

var watchBackoff = retry.Backoff{First: 50 * time.Millisecond, Max: time.Second, Multiplier: 2}

func (s *Session) watch(names []string) {
	request := &credentialsv1.WatchGrantsRequest{Subject: s.subject, Names: names}
	stopFallback := func() {}
	defer func() { stopFallback() }()
	warn := true
	_ = retry.Do(s.ctx, watchBackoff, func(reset func()) bool {
		stream, err := s.clients.Grants.WatchGrants(s.ctx, request, grpc.WaitForReady(true))
		for err == nil {
			var response *credentialsv1.WatchGrantsResponse
			if response, err = stream.Recv(); err == nil {
				warn = true
				reset()
				stopFallback()
				s.setGrants(response.GetGrants())
			}
		}
		if s.markStale() {
			fallback, stop := context.WithCancel(s.ctx)
			stopFallback = stop
			go s.watchRevocations(fallback, names)
		}
		if warn && s.ctx.Err() == nil {
			slog.Warn("lost the stream of a session's secrets", "session", s.subject.GetSessionId(), "error", err)
		}
		warn = false
		return true
	})
}

func (s *Session) setGrants(granted []*credentialsv1.Grant) {
	var grants []*grant
	for _, g := range granted {
		secret := g.GetSecret()
		next := &grant{secret, string(g.GetValue()), placeholder.For(s.subject.GetLineageId(), secret.GetName())}
		s.watchlist.add("secret/"+secret.GetName(), next.value, next.hosts()...)
		grants = append(grants, next)
	}
	s.mu.Lock()
	if s.ctx.Err() == nil {
		s.replace(&grantState{grants: grants, known: true, live: true})
	}
	s.mu.Unlock()
	s.notifyChanged()
}

// markStale records that the watch is disconnected, and reports whether it was connected until now.
func (s *Session) markStale() (wasLive bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if wasLive = s.state.live; wasLive {
		s.replace(&grantState{grants: s.state.grants, known: true})
	}
	if s.ctx.Err() != nil && s.expiry != nil {
		s.expiry.Stop()
	}
	return wasLive
}

func (s *Session) replace(next *grantState) {
	next.since, next.replaced = time.Now(), make(chan struct{})
	close(s.state.replaced)
	s.state = next
}

// notifyChanged calls changed now, and again when the next secret expires.
func (s *Session) notifyChanged() {
	s.mu.Lock()
	if s.expiry != nil {
		s.expiry.Stop()
	}
	var next time.Time
	for _, g := range s.state.grants {
		if at := g.GetExpireTime(); at != nil && !g.expired() && (next.IsZero() || at.AsTime().Before(next)) {
			next = at.AsTime()
		}
	}
	open := s.ctx.Err() == nil
	if open && !next.IsZero() {
		s.expiry = time.AfterFunc(time.Until(next), s.notifyChanged)
	}
	s.mu.Unlock()
	if open && s.changed != nil {
		s.changed()
	}
}
