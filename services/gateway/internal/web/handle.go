package web

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/upstream"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/enforcer"
	"github.com/coppice/coppice/services/gateway/internal/inject"
)

// LimitRule names the limit on a session's concurrent connections and requests.
const LimitRule = "connection-limit"

// uploadTimeout is how long the gateway's own response waits for the rest of an upload.
const uploadTimeout = time.Second

// Forbidden turns a denial into the answer to a request.
func Forbidden(denial *coppicev1.Decision) *inject.Refusal {
	return &inject.Refusal{Status: http.StatusForbidden, Rule: denial.GetRule(), Reason: denial.GetReason(), Ceiling: denial.GetCeiling()}
}

// Denial turns a refusal into a decision for the audit log.
func Denial(refusal *inject.Refusal) *coppicev1.Decision {
	denial := policy.Deny(refusal.Rule, refusal.Reason)
	denial.Ceiling = refusal.Ceiling
	return denial
}

// Describe formats a refusal for the agent.
func Describe(refusal *inject.Refusal) string {
	return fmt.Sprintf("Denied by the Coppice gateway (rule: %s): %s", policy.RuleName(Denial(refusal)), refusal.Reason)
}

func (p *Proxy) handle(w http.ResponseWriter, in *http.Request) {
	defer logPanic()
	conn := connOf(in)
	defer conn.recordNextHeader(in)
	q, refusal := parseQuery(conn, in)
	var err error = refusal
	v := &inspection{Proxy: p, w: w, in: in, q: q}
	if refusal == nil {
		if err = p.forward(v); err == nil {
			return
		}
	}
	q = v.q
	defer awaitUpload(w, in)
	// Close a refused connection, so that the guest's next one is checked again. Close an HTTP/1 upload
	// too, or net/http would wait for the rest of it before responding.
	if conn.Refusal != nil || in.ProtoMajor == 1 && in.ContentLength != 0 {
		w.Header().Set("Connection", "close")
	}
	if refusal = refusalFor(err, q); refusal == nil {
		http.Error(w, fmt.Sprintf("The Coppice gateway got no answer from %s:%d: %s", q.Host, q.Port, upstream.DescribeError(err)), http.StatusBadGateway)
		return
	}
	p.record(in, q, Denial(refusal), nil, v.approvalID)
	w.Header().Set("Coppice-Rule", strings.Trim(strconv.QuoteToASCII(refusal.Rule), `"`))
	if v.tools == nil || !v.tools.Refuse(w, in, Describe(refusal)) {
		http.Error(w, Describe(refusal), refusal.Status)
	}
}

// awaitUpload discards the rest of an HTTP/2 upload before the answer is flushed.
// Otherwise the stream is reset, and Debian 12's curl drops the reason.
func awaitUpload(w http.ResponseWriter, in *http.Request) {
	if in.ProtoMajor == 2 && in.ContentLength != 0 && http.NewResponseController(w).SetReadDeadline(time.Now().Add(uploadTimeout)) == nil {
		_, _ = io.Copy(io.Discard, in.Body)
	}
}

// refusalFor returns nil for an error that the host caused, not the gateway.
func refusalFor(err error, q enforcer.Query) (refusal *inject.Refusal) {
	switch {
	case errors.As(err, &refusal):
		return refusal
	case errors.Is(err, upstream.ErrAddressBlocked):
		return Forbidden(policy.Deny(upstream.GuardRule, q.Host+" cannot be reached: "+upstream.DescribeError(err)))
	case errors.Is(err, errTooManyDials):
		return &inject.Refusal{Status: http.StatusTooManyRequests, Rule: LimitRule, Reason: "this session has too many connections to hosts; try again shortly"}
	}
	return nil
}

// forward checks a request and sends it. If it returns an error, no response has been written.
func (p *Proxy) forward(v *inspection) error {
	w, in := v.w, v.in
	if !p.requests.TryAcquire() {
		return &inject.Refusal{Status: http.StatusTooManyRequests, Rule: LimitRule, Reason: fmt.Sprintf("this session already has %d requests under way", cap(p.requests))}
	}
	defer p.requests.Release()
	ctx, cancel := context.WithCancelCause(in.Context())
	defer cancel(nil)
	v.stop = func(denial *coppicev1.Decision) { cancel(Forbidden(denial)) }
	decision, release := p.enforcer.Admit(ctx, &enforcer.Flow{Query: v.q, Stop: v.stop})
	if enforcer.NeedsNormalPath(decision) {
		if err := v.normalisePath(); err != nil {
			return err
		}
		decision, release = p.enforcer.Admit(ctx, &enforcer.Flow{Query: v.q, Stop: v.stop})
	}
	defer release()
	if policy.Denies(decision) {
		return Forbidden(decision)
	}
	request := p.tracker.Begin()
	defer request.End()

	body, sending := in.Body, (*upload)(nil)
	if in.ProtoMajor == 1 && in.ContentLength != 0 {
		sending = &upload{Reader: in.Body}
		body = sending
	}
	defer v.end()
	v.body, v.headers = body, inject.RulesFor(v.q.Host, p.enforcer.Headers())
	allowed, err := v.inspect(ctx, decision)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	out, exchange, err := v.prepare(ctx)
	if err != nil {
		return err
	}
	if err := v.checkHeader(ctx, out.Header); err != nil {
		return err
	}
	release()
	denial, release := p.enforcer.Readmit(ctx, &enforcer.Flow{Query: v.q, Exchange: exchange, Stop: v.stop}, decision)
	defer release()
	if denial != nil {
		return Forbidden(denial)
	}
	secrets := exchange.Secrets()
	if !p.record(in, v.q, allowed, secrets, v.approvalID) && len(secrets) > 0 {
		return &inject.Refusal{Status: http.StatusServiceUnavailable, Rule: "audit", Reason: "the use of a secret cannot be recorded just now; try again shortly"}
	}
	if in.ProtoMajor == 1 {
		// The guest has no say in a header that a rule sets.
		connOf(in).header.Restore(out.Header, v.ruleHeaderNames()...)
	}
	response, sentHeader, err := p.transports.roundTrip(in, out)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	defer func() { response.Body.Close() }()
	// The host may have answered an upload that the gateway cut short. The guest needs the reason for that instead.
	if err := context.Cause(ctx); err != nil {
		return err
	}
	streaming := response.ContentLength < 0
	if err := exchange.Scrub(response); err != nil {
		return err
	}
	if response.StatusCode == http.StatusSwitchingProtocols {
		return switchProtocols(ctx, request, w, in, response, sentHeader)
	}
	dropHopHeaders(response.Header)
	if sending != nil && !sending.finished.Load() {
		// Otherwise net/http would discard the rest of the upload in order to reuse the connection.
		response.Header.Set("Connection", "close")
	}
	sentHeader.Restore(response.Header)
	if respond(w, response, streaming) != nil {
		// Abort, so that the guest cannot mistake a truncated body for a complete one. In HTTP/1.0, a
		// graceful close marks the end of the body.
		if !in.ProtoAtLeast(1, 1) {
			connOf(in).Abort()
		}
		panic(http.ErrAbortHandler)
	}
	return nil
}

// prepare builds the upstream request, and puts the secrets in.
func (v *inspection) prepare(ctx context.Context) (*http.Request, *inject.Exchange, error) {
	out := outgoing(ctx, v.in, v.q, v.body)
	exchange, err := v.enforcer.Secrets().Prepare(out, v.headers...)
	switch {
	case errors.Is(err, inject.ErrNeedsNormalPath) && v.q.Verbatim:
		if err := v.normalisePath(); err != nil {
			return nil, nil, err
		}
		return v.prepare(ctx)
	case err != nil:
		return nil, nil, err
	case len(exchange.Secrets()) > 0:
		// A server might give another spelling of the name to another site.
		out.Host = canonicalHostHeader(v.in, v.q)
		out.URL.Opaque = targetURL(v.in, v.q, out.Host).Opaque
	}
	return out, exchange, nil
}

func (p *Proxy) record(in *http.Request, q enforcer.Query, decision *coppicev1.Decision, secrets []string, approvalID string) bool {
	record := q.Record(decision)
	record.QueryNames, record.Secrets, record.ApprovalId = queryNames(in.URL.RawQuery), secrets, approvalID
	return p.enforcer.Record(record)
}

// logPanic replaces net/http's own logging, which is off. It omits the panic's value, which might contain
// a secret.
func logPanic() {
	if value := recover(); value != nil {
		if err, _ := value.(error); !errors.Is(err, http.ErrAbortHandler) {
			slog.Error("a request panicked", "stack", string(debug.Stack()))
		}
		panic(http.ErrAbortHandler)
	}
}
