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
	"github.com/coppice/coppice/services/gateway/internal/flight"
	"github.com/coppice/coppice/services/gateway/internal/inject"
	"github.com/coppice/coppice/services/gateway/internal/judge"
	"github.com/coppice/coppice/services/gateway/internal/limit"
	"github.com/coppice/coppice/services/gateway/internal/names"
	"github.com/coppice/coppice/services/gateway/internal/relay"
	"github.com/coppice/coppice/services/gateway/internal/web"
)

const (
	// maxExcess is how many connections past the limit are told so. More are reset.
	maxExcess = 16
	// A guest that says nothing may be waiting for a server to speak first. It is
	// told sooner if it is refused anyway.
	silence        = 30 * time.Second
	refusedSilence = 5 * time.Second
)

var (
	nameServer = netip.AddrPortFrom(guestnet.Gateway.Addr(), 53)
	// requestStart matches as much of a request line as may have come.
	requestStart = regexp.MustCompile(`^[A-Za-z-]+( |$)`)
)

// sandbox is an attached sandbox.
type sandbox struct {
	life    context.Context
	detach  func()
	dialer  *upstream.Dialer
	judge   *judge.Judge
	dns     *names.Server
	proxy   func() *web.Proxy
	flights *flight.Board

	connections, excess limit.Slots
	bandwidth           *rate.Limiter
}

func newSandbox(ctx context.Context, detach func(), shared Shared, rules *gatewayv1.Rules) *sandbox {
	j, flights := judge.New(ctx, shared.Clients, shared.Audit, rules), flight.NewBoard()
	s := &sandbox{
		life: ctx, detach: detach, dialer: shared.Dialer, judge: j, flights: flights,
		proxy: sync.OnceValue(func() *web.Proxy {
			return web.New(ctx, j, flights, shared.Authority, shared.Dialer, shared.Holds, shared.MaxConnections)
		}),
		connections: make(limit.Slots, shared.MaxConnections), excess: make(limit.Slots, maxExcess),
		bandwidth: limit.Bandwidth(shared.MaxBandwidth),
	}
	s.dns = &names.Server{Book: names.NewBook(shared.Notes, j.Subject), Allowed: s.mayLookUp}
	return s
}

func (s *sandbox) mayLookUp(ctx context.Context, name string) bool {
	q := judge.Question{Action: judge.Lookup, Host: name}
	decision := s.judge.Decide(ctx, q)
	s.judge.Record(q.Record(decision))
	return !policy.Denies(decision)
}

func (s *sandbox) accept(conn net.Conn) {
	switch tcp := conn.(*net.TCPConn); {
	case s.connections.Take():
		go s.serve(limit.Hold(s.life, tcp, s.connections, s.bandwidth), nil)
	case s.excess.Take():
		go s.serve(limit.Hold(s.life, tcp, s.excess, s.bandwidth), &inject.Refusal{
			Status: http.StatusTooManyRequests, Rule: web.LimitRule,
			Reason: fmt.Sprintf("this session already has %d connections open", cap(s.connections)),
		})
	default:
		_, _ = tcp.SetLinger(0), tcp.Close()
	}
}

// serve judges a connection, unless it is refused already, and carries it.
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
	q := judge.Question{Action: judge.Connect, Port: destination.Port()}
	if q.Host, err = s.dns.Book.Host(ctx, destination.Addr()); err != nil {
		q.Host, refusal = destination.Addr().String(), web.Forbidden(policy.Deny("unknown-address", err.Error()))
	}
	if refusal == nil {
		q.Opaque = s.judge.Opaque(q.Host, q.Port)
		decision, release := s.judge.Admit(ctx, &judge.Flow{Question: q, Stop: func(*coppicev1.Decision) { conn.Abort() }})
		defer release()
		if !policy.Denies(decision) {
			s.judge.Record(q.Record(decision))
		} else {
			refusal = web.Forbidden(decision)
		}
	}
	switch {
	case refusal != nil:
		if s.judge.Record(q.Record(web.Denial(refusal))); s.judge.ResetsDenied() {
			conn.Abort()
		} else {
			s.inspect(conn, q, refusal)
		}
	case q.Opaque:
		s.pass(conn, q)
	default:
		s.inspect(conn, q, nil)
	}
}

// inspect hands a connection to the proxy, if it speaks HTTP or TLS.
func (s *sandbox) inspect(conn *limit.Conn, q judge.Question, refusal *inject.Refusal) {
	patience := silence
	if refusal != nil {
		patience = refusedSilence
	}
	buffered := bufio.NewReader(conn)
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	secure := relay.StartsTLS(buffered)
	start, _ := buffered.Peek(buffered.Buffered())
	if secure || requestStart.Match(start) {
		_ = conn.SetReadDeadline(time.Time{})
		s.proxy().Serve(&web.Conn{Conn: conn, Buffered: buffered, Host: q.Host, Port: q.Port, Refusal: refusal}, secure)
		return
	}
	if refusal == nil {
		refusal = &inject.Refusal{Rule: "http-only", Reason: fmt.Sprintf("port %d of %s is allowed for HTTP alone; for other protocols allow tcp://%[2]s:%[1]d", q.Port, q.Host)}
		// To connect and leave without a word, as a port check does, is no offence.
		if len(start) > 0 {
			s.recordDenial(q, refusal.Rule, refusal.Reason)
		}
	}
	fmt.Fprintf(conn, "%s\r\n", web.Explain(refusal))
}

// pass joins an opaque connection to its host.
func (s *sandbox) pass(conn *limit.Conn, q judge.Question) {
	stream := s.flights.Begin()
	defer stream.End()
	host, err := s.dialer.Dial(conn.Context(), net.JoinHostPort(q.Host, strconv.Itoa(int(q.Port))))
	if err != nil {
		if errors.Is(err, upstream.ErrAddressBlocked) {
			s.recordDenial(q, upstream.GuardRule, q.Host+" cannot be reached: "+upstream.DescribeError(err))
		}
		conn.Abort()
		return
	}
	relay.Both(conn.Context(), stream, conn, relay.CheckServerName(conn, func(name string) error {
		if name == "" || !policy.IsDNSName(q.Host) || policy.CanonicalHost(name) == q.Host {
			return nil
		}
		err := fmt.Errorf("the connection is to %s, but the TLS server name is another", q.Host)
		s.recordDenial(q, web.AgreementRule, err.Error())
		return err
	}), host)
}

func (s *sandbox) recordDenial(q judge.Question, rule, reason string) {
	s.judge.Record(q.Record(policy.Deny(rule, reason)))
}
