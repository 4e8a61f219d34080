package inject

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/placeholder"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const value = "p@ss w/rd&=+é"

var (
	token = placeholder.For("root", "TOKEN")
	stars = strings.Repeat("*", len(value))
)

// rig is a session, and a fake credentials service that it alone watches.
type rig struct {
	credentialsv1.GrantServiceClient
	*Session
	t       testing.TB
	answers chan *credentialsv1.WatchGrantsResponse // Nil breaks the stream.
	// listed answers the watch that asks for no values.
	listed   chan *credentialsv1.WatchGrantsResponse
	changes  chan struct{}
	notes    *sync.Map
	uses     int
	useError error
	putError error
}

// newRig makes a session of the lineage "root". Its id goes before its ancestors'.
func newRig(t testing.TB, notes *sync.Map, line ...string) *rig {
	r := &rig{t: t, answers: make(chan *credentialsv1.WatchGrantsResponse), changes: make(chan struct{}, 9), notes: notes}
	r.listed = make(chan *credentialsv1.WatchGrantsResponse)
	subject := &credentialsv1.Subject{LineageId: "root", SessionId: line[0], Ancestors: line[1:]}
	r.Session = New(Clients{r, r}, subject, []string{"TOKEN"}, func() { r.changes <- struct{}{} })
	t.Cleanup(r.Close)
	return r
}

func granted(t testing.TB, grants ...*credentialsv1.Grant) *rig {
	return newRig(t, &sync.Map{}, "root").grant(grants...)
}

func secret(value string, bindings ...*coppicev1.Binding) *credentialsv1.Grant {
	return &credentialsv1.Grant{Secret: &coppicev1.Secret{Name: "TOKEN", Bindings: bindings}, Value: []byte(value)}
}

func (r *rig) grant(grants ...*credentialsv1.Grant) *rig {
	r.answers <- &credentialsv1.WatchGrantsResponse{Grants: grants}
	<-r.changes
	return r
}

// expireWait makes the current state look old, so that requests no longer wait for it.
func (r *rig) expireWait() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.state.since = time.Time{}
}

// request has headers as names and values in turn.
func request(method, url, body string, headers ...string) *http.Request {
	req := httptest.NewRequest(http.MethodGet, url, strings.NewReader(body))
	req.Method, req.Header = method, header(headers)
	return req
}

func header(pairs []string) http.Header {
	h := http.Header{}
	for i := 0; i < len(pairs); i += 2 {
		h.Add(pairs[i], pairs[i+1])
	}
	return h
}

func (r *rig) prepared(req *http.Request) *http.Request {
	_, err := r.Prepare(req)
	require.NoError(r.t, err)
	return req
}

func (r *rig) refused(req *http.Request) *Refusal {
	_, err := r.Prepare(req)
	var refusal *Refusal
	require.ErrorAs(r.t, err, &refusal)
	return refusal
}

// response returns what the guest gets of a response.
func (r *rig) response(req *http.Request, status int, body string, headers ...string) (http.Header, string) {
	exchange, err := r.Prepare(req)
	require.NoError(r.t, err)
	resp := &http.Response{StatusCode: status, Header: header(headers), ContentLength: -1, Body: io.NopCloser(strings.NewReader(body))}
	require.NoError(r.t, exchange.Scrub(resp))
	got, err := io.ReadAll(resp.Body)
	require.NoError(r.t, err)
	return resp.Header, string(got)
}

type watch struct {
	grpc.ClientStream
	ctx     context.Context
	answers chan *credentialsv1.WatchGrantsResponse
}

func (w watch) Recv() (*credentialsv1.WatchGrantsResponse, error) {
	select {
	case response := <-w.answers:
		if response != nil {
			return response, nil
		}
	case <-w.ctx.Done():
	}
	return nil, status.Error(codes.Unavailable, "gone")
}

func (r *rig) WatchGrants(ctx context.Context, req *credentialsv1.WatchGrantsRequest, _ ...grpc.CallOption) (grpc.ServerStreamingClient[credentialsv1.WatchGrantsResponse], error) {
	if req.GetWithoutValues() {
		return watch{ctx: ctx, answers: r.listed}, nil
	}
	return watch{ctx: ctx, answers: r.answers}, nil
}

func (r *rig) UseSecret(context.Context, *credentialsv1.UseSecretRequest, ...grpc.CallOption) (*credentialsv1.UseSecretResponse, error) {
	r.uses++
	return nil, r.useError
}

func (r *rig) PutNote(_ context.Context, req *gatewayv1.PutNoteRequest, _ ...grpc.CallOption) (*gatewayv1.PutNoteResponse, error) {
	if len(req.GetKey()) > 512 || len(req.GetValue()) > 16<<10 {
		return nil, status.Error(codes.InvalidArgument, "too large")
	}
	if r.putError == nil {
		r.notes.Store(req.GetKey(), req.GetValue())
	}
	return nil, r.putError
}

func (r *rig) GetNote(_ context.Context, req *gatewayv1.GetNoteRequest, _ ...grpc.CallOption) (*gatewayv1.GetNoteResponse, error) {
	if value, ok := r.notes.Load(req.GetKey()); ok {
		return &gatewayv1.GetNoteResponse{Value: value.([]byte)}, nil
	}
	return nil, status.Error(codes.NotFound, "no such note")
}
