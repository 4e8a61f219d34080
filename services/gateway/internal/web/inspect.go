package web

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/upstream"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/enforcer"
	"github.com/coppice/coppice/services/gateway/internal/inject"
	"github.com/coppice/coppice/services/gateway/internal/inject/scrub"
	"github.com/coppice/coppice/services/gateway/internal/mcp"
)

// inspection holds the state of one request, from the first policy decision until it may be sent.
type inspection struct {
	*Proxy
	w  http.ResponseWriter
	in *http.Request
	q  enforcer.Query
	// headers are the session's rules for the host, as they were when the request came.
	headers []*coppicev1.HeaderRule
	stop    func(denial *coppicev1.Decision)
	// releases are called when the request ends.
	releases []func()

	// body reads the entire body, including any part that has already been inspected.
	body io.ReadCloser
	// fullBody is set once the entire body is in memory.
	fullBody *[]byte
	// searched means that a policy needs the request's tool calls, which are then in tools.
	searched bool
	tools    *mcp.Body

	approvalID string
}

func (v *inspection) end() {
	for _, release := range v.releases {
		release()
	}
}

// normalisePath must be called before a rule or a person judges the path. Decisions made until then did
// not depend on it, so they still hold.
func (v *inspection) normalisePath() error {
	path, err := upstream.NormalisePath(v.q.Path)
	if err != nil {
		return illFormed("a rule depends on the path, and " + err.Error())
	}
	v.q.Path, v.q.Verbatim = path, false
	return nil
}

// ruleHeaderNames returns the canonical names of the headers that the session's rules set.
func (v *inspection) ruleHeaderNames() (names []string) {
	for _, rule := range v.headers {
		names = append(names, http.CanonicalHeaderKey(rule.GetName()))
	}
	return names
}

func (v *inspection) admit(ctx context.Context, f *enforcer.Flow) *coppicev1.Decision {
	f.Query, f.Stop = v.q, v.stop
	decision, release := v.enforcer.Admit(ctx, f)
	v.releases = append(v.releases, release)
	return decision
}

// inspect checks the tool calls of a request that has not been denied, and waits for approval if a policy
// asks for it. It returns the decision that allows the request.
func (v *inspection) inspect(ctx context.Context, decision *coppicev1.Decision) (*coppicev1.Decision, error) {
	var asks []approvalReason
	if policy.Asks(decision) {
		asks = append(asks, approvalReason{decision, v.requestScope()})
	}
	v.searched = v.in.ContentLength != 0 && v.enforcer.ChecksToolCalls()
	if v.searched {
		more, err := v.checkToolCalls(ctx)
		if asks = append(asks, more...); err != nil {
			return nil, err
		}
	}
	if len(asks) > 0 {
		var err error
		if decision, err = v.awaitApproval(ctx, asks); err != nil {
			return nil, err
		}
	}
	if v.in.ContentLength != 0 && !v.searched {
		// Stop the upload if a policy for tool calls is set while the body is being sent.
		sending := &upload{Reader: v.body}
		v.body = readCloser{sending, v.body}
		if denial := v.admit(ctx, &enforcer.Flow{HasUnsentBody: func() bool { return !sending.finished.Load() }}); policy.Denies(denial) {
			return nil, Forbidden(denial)
		}
	}
	return decision, nil
}

func (v *inspection) checkToolCalls(ctx context.Context) (asks []approvalReason, err error) {
	if err := v.findToolCalls(); err != nil || v.tools == nil {
		return nil, err
	}
	if err := v.normalisePath(); err != nil {
		return nil, err
	}
	var records []*coppicev1.AuditRecord
	for _, call := range v.tools.Calls {
		f := &enforcer.Flow{Call: call}
		switch decision := v.admit(ctx, f); {
		case policy.Denies(decision):
			v.enforcer.Record(f.Record(decision))
			refusal := Forbidden(decision)
			if len(v.tools.Calls) > 1 {
				refusal.Reason = fmt.Sprintf("nothing of the batch was sent, because of its call of %.80q: %s", call.Tool, refusal.Reason)
			}
			return nil, refusal
		case policy.Asks(decision):
			asks = append(asks, approvalReason{decision, fmt.Sprintf("calls of the tool %q at %s, with any arguments", call.Tool, v.address())})
			fallthrough
		default:
			records = append(records, f.Record(decision))
		}
	}
	for _, record := range records {
		v.enforcer.Record(record)
	}
	return asks, nil
}

// findToolCalls buffers and parses a body that might contain a tool call. Any other body is streamed.
func (v *inspection) findToolCalls() error {
	decompressed, err := scrub.Decompress(v.in.Header, http.NoBody)
	switch {
	case err != nil:
		return unreadable(err)
	case decompressed != nil:
	case strings.HasPrefix(v.in.Header.Get("Content-Type"), "application/grpc"):
		// Do not wait for the first bytes, because a gRPC client may be waiting for the host.
		v.body = readCloser{&jsonRejectingReader{from: v.body, stop: v.stop}, v.body}
		return nil
	default:
		prefix, maybeJSON, err := mcp.Sniff(v.body)
		if v.body = (readCloser{io.MultiReader(bytes.NewReader(prefix), v.body), v.body}); err != nil || !maybeJSON {
			return err
		}
	}
	if err := v.buffer(); err != nil {
		return err
	}
	return v.parse()
}

// parse looks for tool calls in a body that is in memory.
func (v *inspection) parse() error {
	text, err := v.decompressedBody()
	if err != nil {
		return err
	}
	if _, maybeJSON, _ := mcp.Sniff(bytes.NewReader(text)); !maybeJSON {
		return nil
	}
	// The call waits under its normalised path.
	if id, ok := mcp.Cancelled(text); ok && v.normalisePath() == nil {
		v.cancelWaitingCall(id)
	}
	if v.tools, err = mcp.Parse(text); err != nil {
		return unreadable(err)
	}
	return nil
}

// decompressedBody returns the buffered body without its Content-Encoding.
func (v *inspection) decompressedBody() ([]byte, error) {
	decompressed, err := scrub.Decompress(v.in.Header, bytes.NewReader(*v.fullBody))
	if err != nil {
		return nil, unreadable(err)
	} else if decompressed == nil {
		return *v.fullBody, nil
	}
	if _, maybeJSON, _ := mcp.Sniff(bytes.NewReader(*v.fullBody)); maybeJSON {
		return nil, unreadable(errors.New("it has a Content-Encoding, but does not look compressed"))
	}
	text, err := v.readAll(decompressed)
	if _, refused := errors.AsType[*inject.Refusal](err); err != nil && !refused {
		err = unreadable(errors.New("it cannot be decompressed"))
	}
	return text, err
}

// checkHeader refuses a header that would make the host interpret the request differently from the policy.
// The header may come from the guest or from a header rule.
func (v *inspection) checkHeader(ctx context.Context, header http.Header) error {
	for _, name := range inject.MethodOverrides {
		if slices.ContainsFunc(header[name], func(method string) bool { return !v.mayOverride(ctx, method) }) {
			return &inject.Refusal{Status: http.StatusForbidden, Rule: "method-override", Reason: "this session's requests are checked by their methods, which " + name + " would override"}
		}
	}
	// Latin-1 is many clients' default, and hides no ASCII.
	if charset := mcp.Charset(header); v.searched && charset != "" && (charset != "iso-8859-1" || v.tools != nil) {
		return unreadable(errors.New("its charset is not UTF-8"))
	}
	return nil
}

// mayOverride reports whether the session has no policy, and its host rules also allow the method.
func (v *inspection) mayOverride(ctx context.Context, method string) bool {
	q := v.q
	q.Method = strings.ToUpper(method)
	return !v.enforcer.HasPolicy() && len(method) <= maxMethod && httpguts.ValidHeaderFieldName(method) && policy.Allows(v.enforcer.Decide(ctx, q))
}

func unreadable(why error) *inject.Refusal {
	return &inject.Refusal{Status: http.StatusBadRequest, Rule: "unreadable", Reason: "the policy checks tool calls, and cannot tell what this body calls: " + why.Error()}
}

// jsonRejectingReader stops a body that claims to be gRPC but starts like JSON.
type jsonRejectingReader struct {
	from    io.Reader
	sniffer mcp.Sniffer
	stop    func(denial *coppicev1.Decision)
}

func (r *jsonRejectingReader) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	if _, _ = r.sniffer.Write(p[:n]); r.sniffer.JSON {
		refusal := unreadable(errors.New("it looks like JSON, but its Content-Type is gRPC's"))
		r.stop(Denial(refusal))
		return 0, refusal
	}
	return n, err
}
