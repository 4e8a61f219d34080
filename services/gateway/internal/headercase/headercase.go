// Package headercase keeps the case of HTTP/1 header names, which net/http changes as it parses them.
// Programs depend on it: boto3, for one, takes the keys of an object's metadata from those names.
//
// What a message means is still for net/http to say: a recording supplies only the case of names that
// net/http has parsed. Where it misses one, as in a pipelined request, the name keeps its canonical case.
package headercase

import (
	"bytes"
	"errors"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
)

const maxRecorded = 64 << 10

// managed headers are those that net/http acts on, and finds only by their canonical names.
var managed = []string{"Connection", "Content-Length", "Expect", "Host", "Trailer", "Transfer-Encoding", "Upgrade"}

// Conn is a connection that can record the header of the next message that is read from it.
type Conn struct {
	net.Conn
	recording atomic.Pointer[Recording]
}

// Record starts a recording. It must be called between two messages.
func (c *Conn) Record() *Recording {
	r := new(Recording)
	c.recording.Store(r)
	return r
}

func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if r := c.recording.Load(); r != nil && r.add(p[:n]) {
		c.recording.CompareAndSwap(r, nil)
	}
	return n, err
}

// CloseWrite ends one direction.
func (c *Conn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// Recording is a message's header as it was sent.
type Recording struct {
	mu   sync.Mutex
	text []byte
}

// add appends what has been read, and reports whether the header is complete.
func (r *Recording) add(read []byte) (complete bool) {
	const blankLine = "\r\n\r\n"
	r.mu.Lock()
	defer r.mu.Unlock()
	searched := max(0, len(r.text)-len(blankLine))
	r.text = append(r.text, read[:min(len(read), maxRecorded-len(r.text))]...)
	for {
		end := bytes.Index(r.text[searched:], []byte(blankLine))
		if end < 0 {
			return len(r.text) == maxRecorded
		}
		if end += searched; !isInterim(r.text) {
			r.text = r.text[:end]
			return true
		}
		r.text, searched = r.text[end+len(blankLine):], 0
	}
}

// isInterim recognises a response, such as 100 Continue, that another follows.
func isInterim(message []byte) bool {
	status, ok := bytes.CutPrefix(message, []byte("HTTP/1.1 "))
	return ok && bytes.HasPrefix(status, []byte("1")) && !bytes.HasPrefix(status, []byte("101"))
}

// Restore gives a header's names the case that they were sent in, apart from the canonical names in
// except. After that, the header is fit only to be written. A nil recording changes nothing.
func (r *Recording) Restore(header http.Header, except ...string) {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	// net/http's parser makes up a Cache-Control for `Pragma: no-cache`.
	madeUp := header.Get("Pragma") == "no-cache" && header.Get("Cache-Control") == "no-cache" && !slices.Contains(except, "Cache-Control")
	for line := range bytes.Lines(r.text) {
		sent, _, found := bytes.Cut(line, []byte(":"))
		if !found {
			continue
		}
		name := http.CanonicalHeaderKey(string(sent))
		madeUp = madeUp && name != "Cache-Control"
		if name != string(sent) && header[name] != nil && !slices.Contains(managed, name) && !slices.Contains(except, name) {
			// The nil entry stops net/http from adding a default, such as its own User-Agent.
			header[string(sent)], header[name] = header[name], nil
		}
	}
	if madeUp {
		delete(header, "Cache-Control")
	}
}
