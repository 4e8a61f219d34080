package web

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/approval"
	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/rpc"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/inject"
)

const (
	// maxWaiting is how many of a session's requests may wait, identical ones included.
	maxWaiting = 64
	// maxSchedulerOutage is how long the scheduler may be unavailable before a waiting request is refused.
	maxSchedulerOutage = time.Minute

	unansweredRule = "approval-unanswered"
)

// volatileHeaders differ between a request and its retry, and do not affect what it does.
var volatileHeaders = []string{
	"Amz-Sdk-Invocation-Id", "Amz-Sdk-Request", "Baggage", "Content-Length", "Date", "Idempotency-Key", "Mcp-Session-Id",
	"Traceparent", "Tracestate", "X-Request-Id", "X-Stainless-Retry-Count",
}

// approvalReason is a decision that asks for approval, with what an approval for the whole session would
// allow.
type approvalReason struct {
	decision *coppicev1.Decision
	scope    string
}

// address is the request's URL without its query.
func (v *inspection) address() string {
	if v.q.Scheme == "https" && v.q.Port == 443 || v.q.Scheme == "http" && v.q.Port == 80 {
		return v.q.Scheme + "://" + v.q.Host + v.q.Path
	}
	return fmt.Sprintf("%s://%s:%d%s", v.q.Scheme, v.q.Host, v.q.Port, v.q.Path)
}

func (v *inspection) requestScope() string {
	if v.q.WebSocket {
		return "WebSockets to " + v.address()
	}
	return fmt.Sprintf("%s requests to %s, with any query and body", v.q.Method, v.address())
}

// awaitApproval waits for a person's answer. It returns the decision if they approve, and a refusal
// otherwise.
func (v *inspection) awaitApproval(ctx context.Context, reasons []approvalReason) (*coppicev1.Decision, error) {
	ask := approval.NewRequest(rand.Text())
	for _, reason := range reasons {
		ask.AddDecision(reason.decision, reason.scope)
	}
	// Check first for an approval for the whole session, which needs no buffering of the body.
	answer, err := v.askScheduler(ctx, ask)
	if err == nil && answer.GetRule() == approval.NotCoveredRule {
		if !v.waiting.TryAcquire() {
			return nil, &inject.Refusal{Status: http.StatusTooManyRequests, Rule: approval.LimitRule, Reason: fmt.Sprintf("%d of this session's requests already wait for approval", maxWaiting)}
		}
		defer v.waiting.Release()
		if err := v.describe(ask); err != nil {
			return nil, err
		}
		if v.tools != nil {
			key := v.callKey(v.tools.ID())
			v.calls.Store(key, v)
			defer v.calls.CompareAndDelete(key, v)
		}
		v.record(v.in, v.q, ask.GetDecision(), nil, "")
		answer, err = v.askScheduler(ctx, ask)
	}
	if err != nil || policy.Allows(answer) {
		return answer, err
	}
	refusal := Forbidden(answer)
	switch answer.GetRule() {
	case approval.ExpiredRule:
		refusal.Status = http.StatusRequestTimeout
	case approval.LimitRule:
		refusal.Status = http.StatusTooManyRequests
	}
	return nil, refusal
}

func (v *inspection) callKey(id string) [3]string {
	return [3]string{v.address(), v.in.Header.Get("Mcp-Session-Id"), id}
}

// cancelWaitingCall stops waiting for a call that its client has cancelled, so that the approval is left
// for the retry.
func (v *inspection) cancelWaitingCall(id string) {
	if waiting, ok := v.calls.Load(v.callKey(id)); ok {
		waiting.(*inspection).stop(policy.Deny(unansweredRule, "the client cancelled the call while it waited for approval"))
	}
}

func (v *inspection) askScheduler(ctx context.Context, ask *approval.Request) (*coppicev1.Decision, error) {
	subject := v.enforcer.Subject()
	request := &gatewayv1.HoldRequest{Organisation: subject.GetOrganisation(), SessionId: subject.GetSessionId(), Ask: ask.Ask}
	for reached := time.Now(); ; {
		began := time.Now()
		response, err := v.holds.Hold(ctx, request)
		if err == nil {
			v.approvalID = response.GetApprovalId()
			return response.GetDecision(), nil
		}
		// A long call was waiting for a person, so the scheduler was available until recently.
		if time.Since(began) > maxSchedulerOutage/2 {
			reached = time.Now()
		}
		if status.Code(err) != codes.Unavailable || time.Since(reached) > maxSchedulerOutage || rpc.Sleep(ctx, 250*time.Millisecond) != nil {
			reason := "the request needs approval, which cannot be asked for just now; send it again"
			if ctx.Err() != nil {
				reason = "the request was given up while it waited for approval"
			}
			return nil, &inject.Refusal{Status: http.StatusServiceUnavailable, Rule: unansweredRule, Reason: reason}
		}
	}
}

// describe buffers the request, and fills in the description that the approver sees.
func (v *inspection) describe(ask *approval.Request) error {
	if err := v.buffer(); err != nil {
		return err
	}
	if !v.searched {
		_ = v.parse() // Best effort: the tool calls only make the description clearer and a retry easier to match.
	}
	kind, summary, content := coppicev1.HeldKind_HELD_KIND_REQUEST, v.q.Method+" "+v.address(), sha256.Sum256(*v.fullBody)
	if v.q.WebSocket {
		summary = "WebSocket to " + v.address()
	}
	if v.tools != nil {
		var names []string
		for _, call := range v.tools.Calls {
			names = append(names, call.Tool)
			ask.AddDetail("arguments of "+call.Tool, indented(call.Arguments))
		}
		kind, summary = coppicev1.HeldKind_HELD_KIND_TOOL, fmt.Sprintf("call %s at %s", strings.Join(names, ", "), v.address())
		content = sha256.Sum256([]byte(v.tools.Identity()))
	}
	ask.SetSummary(kind, summary)

	header := v.in.Header.Clone()
	dropHopHeaders(header)
	names := slices.AppendSeq(v.ruleHeaderNames(), maps.Keys(header))
	slices.Sort(names)
	ask.AddDetail("request", v.q.Method+" "+v.address())
	ask.AddDetail("query names", strings.Join(queryNames(v.in.URL.RawQuery), ", "))
	ask.AddDetail("header names", strings.Join(slices.Compact(names), ", "))
	if text, err := v.decompressedBody(); err == nil && utf8.Valid(text) {
		ask.AddDetail("body", string(text))
	} else if len(*v.fullBody) > 0 {
		ask.AddDetail("body", fmt.Sprintf("(%d bytes that are not text)", len(*v.fullBody)))
	}

	for _, name := range volatileHeaders {
		header.Del(name)
	}
	header.Del("Sec-Websocket-Key")
	rules, err := proto.MarshalOptions{Deterministic: true}.Marshal(&coppicev1.Egress{Headers: v.headers})
	ask.SetDigest(summary, v.q.Method, v.in.URL.RawQuery, fmt.Sprintf("%q %q", header, v.in.Trailer), string(rules), string(content[:]))
	return err
}

func indented(value any) string {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	_ = encoder.Encode(value) // It was decoded from JSON.
	return strings.TrimSpace(text.String())
}
