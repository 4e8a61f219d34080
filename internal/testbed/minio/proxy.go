package minio

import (
	"bytes"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
)

// Fault is a failure that a Proxy injects into a request.
type Fault string

// The faults. Truncate and Corrupt change the request body of a PUT, and otherwise the response
// body.
const (
	None     Fault = ""
	Fail     Fault = "fail"
	Truncate Fault = "truncate"
	Corrupt  Fault = "corrupt"
	// LoseAnswer forwards the request but drops the response.
	LoseAnswer Fault = "lose-answer"
)

// Request is one that a proxy has seen.
type Request struct {
	// From is the caller's IP address, and Key is empty for a list or a batch of deletes.
	From, Method, Key string
	// Bytes is the size of the transferred body, once the transfer is over.
	Bytes int64
}

// Proxy sits in front of a server, logs requests, and injects faults into those that a test picks.
type Proxy struct {
	URL string

	server *http.Server
	hook   atomic.Pointer[func(Request) Fault]
	mu     sync.Mutex
	log    []Request
}

// NewProxy starts a proxy at an IP address of this machine.
func (s *Server) NewProxy(ip string) (*Proxy, error) {
	listener, err := net.Listen("tcp", net.JoinHostPort(ip, "0"))
	target, parseErr := url.Parse(s.URL)
	if err := errors.Join(err, parseErr); err != nil {
		return nil, err
	}
	p, quiet := &Proxy{URL: "http://" + listener.Addr().String()}, log.New(io.Discard, "", 0)
	p.server = &http.Server{ErrorLog: quiet, Handler: &httputil.ReverseProxy{
		ErrorLog: quiet, Transport: p,
		// The signature covers the Host header, which stays.
		Rewrite: func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = target.Scheme, target.Host },
	}}
	go func() { _ = p.server.Serve(listener) }()
	return p, nil
}

// Close stops the proxy.
func (p *Proxy) Close() error { return p.server.Close() }

// Hook sets the function that picks each request's fault. It may block the request. Nil removes it.
func (p *Proxy) Hook(pick func(Request) Fault) { p.hook.Store(&pick) }

// Drain returns the requests since it was last called.
func (p *Proxy) Drain() (requests []Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	requests, p.log = p.log, nil
	return requests
}

// RoundTrip implements http.RoundTripper.
func (p *Proxy) RoundTrip(r *http.Request) (*http.Response, error) {
	seen := Request{Method: r.Method, Bytes: r.ContentLength}
	seen.From, _, _ = net.SplitHostPort(r.RemoteAddr)
	_, seen.Key, _ = strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	fault := None
	if pick := p.hook.Load(); pick != nil && *pick != nil {
		fault = (*pick)(seen)
	}
	if fault == Fail {
		return nil, errors.ErrUnsupported
	}
	if r.Method == http.MethodPut && r.Body != nil {
		r.Body = injectFault(r.Body, fault)
	}
	answer, err := http.DefaultTransport.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	if r.Method != http.MethodPut {
		seen.Bytes, answer.Body = answer.ContentLength, injectFault(answer.Body, fault)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.log = append(p.log, seen); fault == LoseAnswer {
		return nil, errors.Join(errors.ErrUnsupported, answer.Body.Close())
	}
	return answer, nil
}

func injectFault(body io.ReadCloser, fault Fault) io.ReadCloser {
	if fault != Truncate && fault != Corrupt {
		return body
	}
	defer body.Close()
	content, _ := io.ReadAll(body)
	if fault == Truncate {
		content = content[:len(content)/2]
	} else if len(content) > 0 {
		content[len(content)/2] ^= 1
	}
	return io.NopCloser(bytes.NewReader(content))
}
