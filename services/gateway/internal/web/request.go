package web

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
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

// hopHeaders apply to one connection, and are not forwarded. Proxy-Authorization is not among them: the
// guest knows of no proxy, so it is meant for the host.
var hopHeaders = []string{"Connection", "Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade"}

// parseQuery validates a request and builds its policy query. With a refusal, the query has the fields
// that were valid.
func parseQuery(conn *Conn, in *http.Request) (enforcer.Query, *inject.Refusal) {
	q := enforcer.Query{Action: enforcer.Request, Host: conn.Host, Port: conn.Port, Scheme: "http", WebSocket: isWebSocket(in.Header)}
	if in.TLS != nil {
		q.Scheme = "https"
	}
	malformed := func(reason string) (enforcer.Query, *inject.Refusal) {
		return q, cmp.Or(conn.Refusal, illFormed(reason))
	}
	if len(in.Method) > maxMethod || !httpguts.ValidHeaderFieldName(in.Method) || in.Method != strings.ToUpper(in.Method) {
		return malformed("the method must be a short word in upper case")
	}
	if q.Method = in.Method; q.Method == http.MethodConnect {
		return malformed("CONNECT is not passed on; reach the host directly, with no proxy setting")
	}
	path := cmp.Or(in.URL.RawPath, in.URL.EscapedPath(), in.URL.Opaque, "/")
	if !strings.HasPrefix(path, "/") {
		return malformed("the path must begin with a slash")
	}
	// HTTP/2 allows a space, which would break an HTTP/1 request line.
	q.Path = strings.ReplaceAll(path, " ", "%20")
	q.Verbatim = !upstream.IsNormalPath(q.Path)
	if strings.Contains(in.URL.RawQuery, " ") {
		return malformed("the query holds a space")
	}
	return q, cmp.Or(conn.Refusal, checkSameHost(conn, in))
}

func illFormed(reason string) *inject.Refusal {
	return &inject.Refusal{Status: http.StatusBadRequest, Rule: "well-formed", Reason: reason}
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
	out := (&http.Request{
		Method: q.Method, Host: hostHeader(in, q), Header: in.Header.Clone(),
		Body: body, ContentLength: in.ContentLength, TransferEncoding: in.TransferEncoding, Trailer: in.Trailer,
	}).WithContext(ctx)
	out.URL = targetURL(in, q, out.Host)
	dropHopHeaders(out.Header)
	out.Header.Del("Host")
	if in.ContentLength == 0 {
		out.Body = nil
		// net/http writes a length of zero only for these methods, but lets it through under this name.
		if out.Header["Content-Length"] != nil && !slices.Contains([]string{http.MethodPost, http.MethodPut, http.MethodPatch}, q.Method) {
			out.Header["content-length"] = []string{"0"}
		}
	}
	// This says only what holds anyway, but a signature may cover it.
	if connection := in.Header.Get("Connection"); strings.EqualFold(connection, "keep-alive") {
		out.Header.Set("Connection", connection)
	}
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

// hostHeader returns a Host header that has passed checkSameHost. Signatures cover its case and final dot,
// so it stays as it is if it is a plain name.
func hostHeader(in *http.Request, q enforcer.Query) string {
	if name, _, _ := strings.Cut(in.Host, ":"); name == q.Host || policy.IsDNSName(name) {
		return in.Host
	}
	return canonicalHostHeader(in, q)
}

func canonicalHostHeader(in *http.Request, q enforcer.Query) string {
	if strings.Contains(in.Host, ":") {
		return net.JoinHostPort(q.Host, strconv.Itoa(int(q.Port)))
	}
	return q.Host
}

// targetURL returns a URL for which net/http sends the query's path byte for byte.
func targetURL(in *http.Request, q enforcer.Query, hostHeader string) *url.URL {
	path, _ := url.PathUnescape(q.Path)
	target := &url.URL{
		Scheme: q.Scheme, Host: net.JoinHostPort(q.Host, strconv.Itoa(int(q.Port))),
		Path: path, RawPath: q.Path, RawQuery: in.URL.RawQuery, ForceQuery: in.URL.ForceQuery,
	}
	// net/url escapes characters such as "|" and "{", unless the path is opaque.
	if q.Verbatim && target.EscapedPath() != q.Path {
		target.Opaque = q.Path
		// It would take what follows a leading "//" for the host, so such a path goes in a whole URL.
		if strings.HasPrefix(q.Path, "//") {
			target.Opaque = "//" + hostHeader + q.Path
		}
	}
	return target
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
