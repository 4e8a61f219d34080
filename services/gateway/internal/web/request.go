package web

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/net/http/httpguts"

	"github.com/coppice/coppice/internal/policy"
	"github.com/coppice/coppice/internal/upstream"
	"github.com/coppice/coppice/services/gateway/internal/enforcer"
	"github.com/coppice/coppice/services/gateway/internal/inject"
)

const (
	// SameHostRule requires the TLS server name and the Host header to match the host that was dialled.
	SameHostRule = "same-host"

	maxMethod         = 32
	maxQueryNames     = 32
	maxQueryNameBytes = 64
)

// hopHeaders apply to one connection, and are not forwarded.
var hopHeaders = []string{"Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade"}

// parseQuery validates a request and builds its policy query. With a refusal, the query has the fields
// that were valid.
func parseQuery(conn *Conn, in *http.Request) (enforcer.Query, *inject.Refusal) {
	q := enforcer.Query{Action: enforcer.Request, Host: conn.Host, Port: conn.Port, Scheme: "http", WebSocket: isWebSocket(in.Header)}
	if in.TLS != nil {
		q.Scheme = "https"
	}
	malformed := func(reason string) (enforcer.Query, *inject.Refusal) {
		return q, cmp.Or(conn.Refusal, &inject.Refusal{Status: http.StatusBadRequest, Rule: "well-formed", Reason: reason})
	}
	if len(in.Method) > maxMethod || !httpguts.ValidHeaderFieldName(in.Method) || in.Method != strings.ToUpper(in.Method) {
		return malformed("the method must be a short word in upper case")
	}
	if q.Method = in.Method; q.Method == http.MethodConnect {
		return malformed("CONNECT is not passed on; reach the host directly, with no proxy setting")
	}
	var err error
	if q.Path, err = upstream.NormalisePath(cmp.Or(in.URL.RawPath, in.URL.EscapedPath(), in.URL.Opaque, "/")); err != nil {
		return malformed(err.Error())
	}
	// HTTP/2 allows a space, which would break an HTTP/1 request line.
	if strings.Contains(in.URL.RawQuery, " ") {
		return malformed("the query holds a space")
	}
	return q, cmp.Or(conn.Refusal, checkSameHost(conn, in))
}

func checkSameHost(conn *Conn, in *http.Request) *inject.Refusal {
	named := url.URL{Host: in.Host}
	var other string
	switch port := named.Port(); {
	case in.TLS != nil && in.TLS.ServerName != "" && policy.CanonicalHost(in.TLS.ServerName) != conn.Host:
		other = "TLS server name"
	case in.Host != "" && policy.CanonicalHost(named.Hostname()) != conn.Host, port != "" && port != strconv.Itoa(int(conn.Port)):
		other = "Host header"
	default:
		return nil
	}
	return &inject.Refusal{
		Status: http.StatusForbidden, Rule: SameHostRule,
		Reason: fmt.Sprintf("the connection is to %s:%d, but the %s names another host or port", conn.Host, conn.Port, other),
	}
}

// outgoing builds the upstream request from the query, so that what is sent is exactly what was checked.
func outgoing(ctx context.Context, in *http.Request, q enforcer.Query, body io.ReadCloser) *http.Request {
	path, _ := url.PathUnescape(q.Path)
	target := &url.URL{
		Scheme: q.Scheme, Host: net.JoinHostPort(q.Host, strconv.Itoa(int(q.Port))),
		Path: path, RawPath: q.Path, RawQuery: in.URL.RawQuery, ForceQuery: in.URL.ForceQuery,
	}
	out := (&http.Request{
		Method: q.Method, URL: target, Host: q.Host, Header: in.Header.Clone(),
		Body: body, ContentLength: in.ContentLength, Trailer: in.Trailer,
	}).WithContext(ctx)
	if strings.Contains(in.Host, ":") {
		out.Host = target.Host
	}
	if in.ContentLength == 0 {
		out.Body = nil
	}
	dropHopHeaders(out.Header)
	out.Header.Del("Host")
	if httpguts.HeaderValuesContainsToken(in.Header["Te"], "trailers") {
		out.Header.Set("Te", "trailers")
	}
	// Other upgrades, such as h2c, would carry requests that are never checked.
	if isWebSocket(in.Header) {
		out.Header.Set("Connection", "Upgrade")
		out.Header.Set("Upgrade", "websocket")
	}
	if _, ok := out.Header["User-Agent"]; !ok {
		out.Header.Set("User-Agent", "") // Or Go would send its own.
	}
	return out
}

func isWebSocket(header http.Header) bool {
	return httpguts.HeaderValuesContainsToken(header["Connection"], "upgrade") && strings.EqualFold(header.Get("Upgrade"), "websocket")
}

func dropHopHeaders(header http.Header) {
	for _, list := range header["Connection"] {
		for name := range strings.SplitSeq(list, ",") {
			header.Del(strings.TrimSpace(name))
		}
	}
	for _, name := range hopHeaders {
		delete(header, name)
	}
}

// queryNames returns the names of a query's parameters, for the audit record. It skips a part with nothing
// after its "=", which may be a value in base64.
func queryNames(query string) []string {
	var names []string
	for pair := range strings.SplitSeq(query, "&") {
		if name, value, _ := strings.Cut(pair, "="); strings.Trim(value, "=") != "" && len(names) < maxQueryNames {
			names = append(names, strings.Clone(strings.ToValidUTF8(name[:min(len(name), maxQueryNameBytes)], "")))
		}
	}
	return names
}

// upload is the body of an HTTP/1 request.
type upload struct {
	io.Reader
	finished atomic.Bool
}

func (u *upload) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if err == io.EOF {
		u.finished.Store(true)
	}
	return n, err
}

// Close leaves the body to the server, since closing it waits for the guest.
func (*upload) Close() error { return nil }
