package scrub

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// minInName is the shortest value that is looked for in the names of headers.
const minInName = 8

// Scrubber cleans the response to one request.
type Scrubber struct {
	source Source
	head   bool
	window *window
}

// New changes a request so that its response can be inspected.
func New(req *http.Request, source Source) *Scrubber {
	s := &Scrubber{source: source, head: req.Method == http.MethodHead}
	req.Header.Del("Sec-Websocket-Extensions")
	for _, name := range []string{"Accept-Encoding", "Grpc-Accept-Encoding", "Connect-Accept-Encoding"} {
		acceptOnlyKnown(req.Header, name)
	}
	if req.Method == http.MethodGet && req.Header["Range"] != nil {
		s.window = widen(req, source())
	}
	return s
}

// Response masks the status and headers, and wraps the body and trailers to do the same. A compressed body
// is forwarded uncompressed. An error says why the response can't be inspected, and none of it may then be
// forwarded.
func (s *Scrubber) Response(resp *http.Response) error {
	var err error
	switch {
	case resp.StatusCode == http.StatusSwitchingProtocols:
		err = s.upgrade(resp)
	case s.head || resp.StatusCode == http.StatusNoContent || resp.StatusCode == http.StatusNotModified:
		s.replaceBody(resp, http.NoBody)
	default:
		err = s.body(resp)
	}
	resp.Status = s.source.Text(resp.Status)
	s.source.Header(resp.Header)
	s.source.Header(resp.Trailer)
	return err
}

// Header masks the values of a header, and drops a field whose name holds a needle.
func (source Source) Header(header http.Header) {
	needles := source()
	fixed := Source(func() []*Needle { return needles })
	for name, values := range header {
		lower := strings.ToLower(name) // Names have lost their case by now.
		if slices.ContainsFunc(needles, func(n *Needle) bool { return len(n.lower) >= minInName && strings.Contains(lower, n.lower) }) {
			delete(header, name)
		} else if name != "Content-Length" {
			for i, value := range values {
				values[i] = fixed.Text(value)
			}
		}
	}
}

func (s *Scrubber) upgrade(resp *http.Response) error {
	conn, ok := resp.Body.(io.ReadWriteCloser)
	if !ok || !strings.EqualFold(resp.Header.Get("Upgrade"), "websocket") || resp.Header.Get("Sec-Websocket-Extensions") != "" {
		return errors.New("it switches to another protocol than plain WebSocket")
	}
	resp.Body = struct {
		io.Reader
		io.WriteCloser
	}{s.source.frames(conn), conn}
	return nil
}

func (s *Scrubber) body(resp *http.Response) error {
	outer := codings(resp.Header, "Content-Encoding")
	if resp.ContentLength == 0 {
		outer = nil
	}
	inner := codings(resp.Header, "Grpc-Encoding", "Connect-Content-Encoding")
	framed := isEnveloped(resp.Header.Get("Content-Type"))
	partial := resp.StatusCode == http.StatusPartialContent
	all := slices.Concat(outer, inner)
	switch {
	case slices.ContainsFunc(all, func(coding string) bool { return decoders[coding] == nil }):
		return errors.New("it is compressed with something other than gzip, deflate, br or zstd")
	case len(outer) > maxCodings || len(inner) > 1 || len(inner) == 1 && !framed:
		return fmt.Errorf("its compression (%.64s) can't be undone", strings.Join(all, ", "))
	case partial && (len(all) > 0 || framed):
		return errors.New("it is a part of compressed or framed data; ask without Range")
	}

	var body io.Reader = resp.Body
	for _, coding := range slices.Backward(outer) {
		body = decoders[coding].lazyReader(body)
	}
	if len(all) > 0 {
		for _, name := range []string{"Content-Encoding", "Content-Length", "Content-Digest", "Content-Md5", "Repr-Digest", "Digest"} {
			resp.Header.Del(name)
		}
		resp.ContentLength = -1
	}
	if framed {
		body = s.source.messages(body, decoders[strings.Join(inner, "")])
	} else {
		body = s.source.stream(body)
	}
	if partial {
		var err error
		if body, err = s.window.narrow(resp, body); err != nil {
			return err
		}
	}
	s.replaceBody(resp, body)
	return nil
}

func setLength(resp *http.Response, length int64) {
	resp.ContentLength = length
	resp.Header.Set("Content-Length", strconv.FormatInt(length, 10))
}

func (s *Scrubber) replaceBody(resp *http.Response, masked io.Reader) {
	resp.Body = &maskedBody{masked: masked, original: resp.Body, resp: resp, source: s.source}
}

// maskedBody also masks the trailers, which appear as the original ends or is closed.
type maskedBody struct {
	masked   io.Reader
	original io.Closer
	resp     *http.Response
	source   Source
	mu       sync.Mutex // Close may be called to interrupt Read.
}

func (b *maskedBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	n, err := b.masked.Read(p)
	if err != nil {
		b.source.Header(b.resp.Trailer)
		// The errors of net/http quote what they could not parse.
		if text := b.source.Text(err.Error()); text != err.Error() {
			err = errors.New(text)
		}
	}
	return n, err
}

func (b *maskedBody) Close() error {
	err := b.original.Close()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.source.Header(b.resp.Trailer)
	return err
}
