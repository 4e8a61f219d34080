package sandbox

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"regexp"
	"strconv"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/coppice/coppice/internal/guestnet"
	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/sandboxnet"
	"github.com/coppice/coppice/internal/upstream"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/activity"
	"github.com/coppice/coppice/services/gateway/internal/enforcer"
	"github.com/coppice/coppice/services/gateway/internal/inject"
	"github.com/coppice/coppice/services/gateway/internal/limit"
	"github.com/coppice/coppice/services/gateway/internal/relay"
	"github.com/coppice/coppice/services/gateway/internal/resolver"
	"github.com/coppice/coppice/services/gateway/internal/web"
)

const (
	// maxExcess is how many connections over the limit get an explanation. Further ones are reset.
	maxExcess = 16
	// A guest that sends nothing may be waiting for the server to send first. If its connection is refused
	// anyway, it is told sooner.
	firstByteTimeout        = 30 * time.Second
	refusedFirstByteTimeout = 5 * time.Second
)

var (
	nameServer = netip.AddrPortFrom(guestnet.Gateway.Addr(), 53)
	// requestStart matches the start of an HTTP request line, which may be incomplete.
	requestStart = regexp.MustCompile(`^[A-Za-z-]+( |$)`)
)

// sandbox is an attached sandbox.
type sandbox struct {
	ctx      context.Context
	detach   func()
	dialer   *upstream.Dialer
	enforcer *enforcer.Enforcer
	dns      *resolver.Server
	proxy    func() *web.Proxy
	tracker  *activity.Tracker

	connections, excess limit.Slots
	bandwidth           *rate.Limiter
}

func newSandbox(ctx context.Context, detach func(), shared Shared, rules *gatewayv1.Rules) *sandbox {
	rulesEnforcer, tracker := enforcer.New(ctx, shared.Clients, shared.Audit, rules), activity.NewTracker()
	s := &sandbox{
		ctx: ctx, detach: detach, dialer: shared.Dialer, enforcer: rulesEnforcer, tracker: tracker,
		proxy: sync.OnceValue(func() *web.Proxy {
			return web.New(ctx, rulesEnforcer, tracker, shared.Authority, shared.Dialer, shared.Holds, shared.MaxConnections)
		}),
		connections: make(limit.Slots, shared.MaxConnections), excess: make(limit.Slots, maxExcess),
		bandwidth: limit.Bandwidth(shared.MaxBandwidth),
	}
	s.dns = &resolver.Server{AddressMap: resolver.NewAddressMap(shared.Notes, rulesEnforcer.Subject, rulesEnforcer.IsRealHost), Allowed: s.mayLookUp}
	return s
}

func (s *sandbox) mayLookUp(ctx context.Context, name string) bool {
	q := enforcer.Query{Action: enforcer.Lookup, Host: name}
	decision := s.enforcer.Decide(ctx, q)
	s.enforcer.Record(q.Record(decision))
	return !policy.Denies(decision)
}

// hostAt returns the name or the address that a guest means to reach.
//
// A synthetic address without a name is either a real host's, or one whose name has been forgotten. What
// was meant for a name must not reach a stranger. So it counts as real only if a rule says so, or if the
// connection is inspected, since each request must then name the address as its host.
func (s *sandbox) hostAt(ctx context.Context, destination netip.AddrPort) (string, error) {
	address := destination.Addr()
	host, err := s.dns.AddressMap.Host(ctx, address)
	if !errors.Is(err, resolver.ErrNoName) || !policy.SyntheticRange.Contains(address) {
		return host, err
	}
	q := enforcer.Query{Action: enforcer.Connect, Host: address.String(), Port: destination.Port()}
	if s.enforcer.IsRealHost(address) || !s.enforcer.Opaque(q.Host, q.Port) && !policy.Denies(s.enforcer.Decide(ctx, q)) {
		return q.Host, nil
	}
	return "", fmt.Errorf("%w, or allow %s itself if it is a real host", err, address)
}

func (s *sandbox) accept(conn net.Conn) {
	switch tcp := conn.(*net.TCPConn); {
	case s.connections.TryAcquire():
		go s.serve(limit.NewConn(s.ctx, tcp, s.connections, s.bandwidth), nil)
	case s.excess.TryAcquire():
		go s.serve(limit.NewConn(s.ctx, tcp, s.excess, s.bandwidth), &inject.Refusal{
			Status: http.StatusTooManyRequests, Rule: web.LimitRule,
			Reason: fmt.Sprintf("this session already has %d connections open", cap(s.connections)),
		})
	default:
		_, _ = tcp.SetLinger(0), tcp.Close()
	}
}

// serve checks a connection against the rules, unless it is already refused, and handles its traffic.
func (s *sandbox) serve(conn *limit.Conn, refusal *inject.Refusal) {
	defer conn.Close()
	ctx := conn.Context()
	destination, err := sandboxnet.Destination(conn)
	if err != nil {
		return
	}
	if destination == nameServer {
		s.dns.ServeStream(ctx, conn)
		return
	}
	q := enforcer.Query{Action: enforcer.Connect, Port: destination.Port()}
	if q.Host, err = s.hostAt(ctx, destination); err != nil {
		q.Host, refusal = destination.Addr().String(), web.Forbidden(policy.Deny("unknown-address", err.Error()))
	}
	if refusal == nil {
		q.Opaque = s.enforcer.Opaque(q.Host, q.Port)
		decision, release := s.enforcer.Admit(ctx, &enforcer.Flow{Query: q, Stop: func(*coppicev1.Decision) { conn.Abort() }})
		defer release()
		if !policy.Denies(decision) {
			s.enforcer.Record(q.Record(decision))
		} else {
			refusal = web.Forbidden(decision)
		}
	}
	switch {
	case refusal != nil:
		if s.enforcer.Record(q.Record(web.Denial(refusal))); s.enforcer.ResetsDenied() {
			conn.Abort()
		} else {
			s.inspect(conn, q, refusal)
		}
	case q.Opaque:
		s.relayOpaque(conn, q)
	default:
		s.inspect(conn, q, nil)
	}
}

// inspect hands a connection to the proxy, if it speaks HTTP or TLS.
func (s *sandbox) inspect(conn *limit.Conn, q enforcer.Query, refusal *inject.Refusal) {
	timeout := firstByteTimeout
	if refusal != nil {
		timeout = refusedFirstByteTimeout
	}
	buffered := bufio.NewReader(conn)
	_ = conn.SetReadDeadline(time.Now().Add(timeout))
	secure := relay.StartsTLS(buffered)
	start, _ := buffered.Peek(buffered.Buffered())
	if secure || requestStart.Match(start) {
		_ = conn.SetReadDeadline(time.Time{})
		s.proxy().Serve(&web.Conn{Conn: conn, Buffered: buffered, Host: q.Host, Port: q.Port, Refusal: refusal}, secure)
		return
	}
	if refusal == nil {
		refusal = &inject.Refusal{Rule: "http-only", Reason: fmt.Sprintf("port %d of %s is allowed for HTTP alone; for other protocols allow tcp://%[2]s:%[1]d", q.Port, q.Host)}
		// Do not record a connection that sends nothing, such as a port check, as a denial.
		if len(start) > 0 {
			s.recordDenial(q, refusal.Rule, refusal.Reason)
		}
	}
	fmt.Fprintf(conn, "%s\r\n", web.Describe(refusal))
}

// relayOpaque connects an opaque connection to its host.
func (s *sandbox) relayOpaque(conn *limit.Conn, q enforcer.Query) {
	stream := s.tracker.Begin()
	defer stream.End()
	host, err := s.dialer.Dial(conn.Context(), net.JoinHostPort(q.Host, strconv.Itoa(int(q.Port))))
	if err != nil {
		if errors.Is(err, upstream.ErrAddressBlocked) {
			s.recordDenial(q, upstream.GuardRule, q.Host+" cannot be reached: "+upstream.DescribeError(err))
		}
		conn.Abort()
		return
	}
	relay.Copy(conn.Context(), stream, conn, relay.CheckServerName(conn, func(name string) error {
		if name == "" || !policy.IsDNSName(q.Host) || policy.CanonicalHost(name) == q.Host {
			return nil
		}
		err := fmt.Errorf("the connection is to %s, but the TLS server name is another", q.Host)
		s.recordDenial(q, web.SameHostRule, err.Error())
		return err
	}), host)
}

func (s *sandbox) recordDenial(q enforcer.Query, rule, reason string) {
	s.enforcer.Record(q.Record(policy.Deny(rule, reason)))
}
