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
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/gateway/internal/inject"
	"github.com/coppice/coppice/services/gateway/internal/inject/scrub"
	"github.com/coppice/coppice/services/gateway/internal/judge"
	"github.com/coppice/coppice/services/gateway/internal/mcp"
)

// vetting is one request, from its first decision until it may be sent.
type vetting struct {
	*Proxy
	w  http.ResponseWriter
	in *http.Request
	q  judge.Question
	// headers are the session's rules for the host, as they were when the request came.
	headers []*coppicev1.HeaderRule
	stop    func(denial *coppicev1.Decision)
	// releases are called at its end.
	releases []func()

	// body is all of the body, whatever has been read of it.
	body io.ReadCloser
	// whole is set once it is all in memory.
	whole *[]byte
	// searched says that its tool calls must be found, and tools has them.
	searched bool
	tools    *mcp.Body

	approvalID string
}

func (v *vetting) end() {
	for _, release := range v.releases {
		release()
	}
}

func (v *vetting) admit(ctx context.Context, f *judge.Flow) *coppicev1.Decision {
	f.Question, f.Stop = v.q, v.stop
	decision, release := v.judge.Admit(ctx, f)
	v.releases = append(v.releases, release)
	return decision
}

// vet judges the tool calls of a request that has not been denied, and waits for a person
// if a policy asks. It returns what lets the request go.
func (v *vetting) vet(ctx context.Context, decision *coppicev1.Decision) (*coppicev1.Decision, error) {
	var asks []reasonToAsk
	if policy.Asks(decision) {
		asks = append(asks, reasonToAsk{decision, v.requestScope()})
	}
	v.searched = v.in.ContentLength != 0 && v.judge.JudgesTools()
	if v.searched {
		more, err := v.judgeTools(ctx)
		if asks = append(asks, more...); err != nil {
			return nil, err
		}
	}
	if len(asks) > 0 {
		var err error
		if decision, err = v.hold(ctx, asks); err != nil {
			return nil, err
		}
	}
	if v.in.ContentLength != 0 && !v.searched {
		// A body that is on its way must not get past a policy that is set meanwhile.
		sending := &upload{Reader: v.body}
		v.body = readCloser{sending, v.body}
		if denial := v.admit(ctx, &judge.Flow{Unsent: func() bool { return !sending.finished.Load() }}); policy.Denies(denial) {
			return nil, Forbidden(denial)
		}
	}
	return decision, nil
}

func (v *vetting) judgeTools(ctx context.Context) (asks []reasonToAsk, err error) {
	if err := v.findTools(); err != nil || v.tools == nil {
		return nil, err
	}
	var records []*coppicev1.AuditRecord
	for _, call := range v.tools.Calls {
		f := &judge.Flow{Call: call}
		switch decision := v.admit(ctx, f); {
		case policy.Denies(decision):
			v.judge.Record(f.Record(decision))
			refusal := Forbidden(decision)
			if len(v.tools.Calls) > 1 {
				refusal.Reason = fmt.Sprintf("nothing of the batch was sent, because of its call of %.80q: %s", call.Tool, refusal.Reason)
			}
			return nil, refusal
		case policy.Asks(decision):
			asks = append(asks, reasonToAsk{decision, fmt.Sprintf("calls of the tool %q at %s, with any arguments", call.Tool, v.address())})
			fallthrough
		default:
			records = append(records, f.Record(decision))
		}
	}
	for _, record := range records {
		v.judge.Record(record)
	}
	return asks, nil
}

// findTools reads a body that might hold a tool call, and leaves any other to stream.
func (v *vetting) findTools() error {
	decompressed, err := scrub.Decompress(v.in.Header, http.NoBody)
	switch {
	case err != nil:
		return unreadable(err)
	case decompressed != nil:
	case strings.HasPrefix(v.in.Header.Get("Content-Type"), "application/grpc"):
		// The guest may wait for the host to speak first.
		v.body = readCloser{&notJSON{from: v.body, stop: v.stop}, v.body}
		return nil
	default:
		lead, mightBe, err := mcp.Sniff(v.body)
		if v.body = (readCloser{io.MultiReader(bytes.NewReader(lead), v.body), v.body}); err != nil || !mightBe {
			return err
		}
	}
	if err := v.buffer(); err != nil {
		return err
	}
	return v.parse()
}

// parse looks for tool calls in a body that is in memory.
func (v *vetting) parse() error {
	text, err := v.plain()
	if err != nil {
		return err
	}
	if _, mightBe, _ := mcp.Sniff(bytes.NewReader(text)); !mightBe {
		return nil
	}
	if id, ok := mcp.Cancelled(text); ok {
		v.giveUp(id)
	}
	if v.tools, err = mcp.Parse(text); err != nil {
		return unreadable(err)
	}
	return nil
}

// plain is the body that is in memory, without its compression.
func (v *vetting) plain() ([]byte, error) {
	decompressed, err := scrub.Decompress(v.in.Header, bytes.NewReader(*v.whole))
	if err != nil {
		return nil, unreadable(err)
	} else if decompressed == nil {
		return *v.whole, nil
	}
	if _, mightBe, _ := mcp.Sniff(bytes.NewReader(*v.whole)); mightBe {
		return nil, unreadable(errors.New("it has a Content-Encoding, but does not look compressed"))
	}
	text, err := v.readAll(decompressed)
	if _, refused := errors.AsType[*inject.Refusal](err); err != nil && !refused {
		err = unreadable(errors.New("it cannot be decompressed"))
	}
	return text, err
}

// checkHeader refuses a header, the session's own or a rule's, with which the host would
// read the request otherwise than a policy has.
func (v *vetting) checkHeader(ctx context.Context, header http.Header) error {
	for _, name := range inject.MethodOverrides {
		if slices.ContainsFunc(header[name], func(method string) bool { return !v.mayOverride(ctx, method) }) {
			return &inject.Refusal{Status: http.StatusForbidden, Rule: "method-override", Reason: "this session's requests are judged by their methods, which " + name + " would override"}
		}
	}
	// Latin-1 is many clients' default, and hides no ASCII.
	if charset := mcp.Charset(header); v.searched && charset != "" && (charset != "iso-8859-1" || v.tools != nil) {
		return unreadable(errors.New("its charset is not UTF-8"))
	}
	return nil
}

// mayOverride is true only where host rules alone decide, and allow that method too.
func (v *vetting) mayOverride(ctx context.Context, method string) bool {
	q := v.q
	q.Method = strings.ToUpper(method)
	return !v.judge.HasPolicy() && len(method) <= maxMethod && httpguts.ValidHeaderFieldName(method) && policy.Allows(v.judge.Decide(ctx, q))
}

func unreadable(why error) *inject.Refusal {
	return &inject.Refusal{Status: http.StatusBadRequest, Rule: "unreadable", Reason: "the policy judges tool calls, and cannot tell what this body calls: " + why.Error()}
}

// notJSON stops a body whose first bytes belie its content type.
type notJSON struct {
	from    io.Reader
	sniffer mcp.Sniffer
	stop    func(denial *coppicev1.Decision)
}

func (r *notJSON) Read(p []byte) (int, error) {
	n, err := r.from.Read(p)
	if _, _ = r.sniffer.Write(p[:n]); r.sniffer.JSON {
		refusal := unreadable(errors.New("it looks like JSON, but its Content-Type is gRPC's"))
		r.stop(Denial(refusal))
		return 0, refusal
	}
	return n, err
}
