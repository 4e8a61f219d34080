// Package mcp finds the MCP tool calls in a request's body. A host may parse a body more leniently than
// the gateway does, so an ambiguous body is refused.
package mcp

import (
	"errors"
	"io"
	"net/http"
	"regexp"
	"strings"
)

// maxLeadingSpace is how much white space may start a body before it is assumed to be JSON.
const maxLeadingSpace = 1024

var charsetPattern = regexp.MustCompile(`(?i)charset[^=;]*=\s*"?([^;",\s]*)`)

// Sniffer tells from a body's first bytes whether some parser might take it for JSON:
// after a byte order mark or a comment, or in UTF-16 or UTF-32.
type Sniffer struct {
	seen, zeros int
	// wide means that zero bytes preceded the opening character, as in UTF-16, so one must follow it.
	wide bool
	// Done means that the sniffer has decided, and JSON is its result.
	Done, JSON bool
}

// Write takes the next bytes.
func (s *Sniffer) Write(p []byte) (int, error) {
	for i := 0; i < len(p) && !s.Done; i++ {
		s.take(p[i])
	}
	return len(p), nil
}

func (s *Sniffer) take(b byte) {
	s.seen++
	switch opens := strings.IndexByte("{[/", b) >= 0; {
	case s.wide:
		s.Done, s.JSON = true, b == 0
	case s.seen > maxLeadingSpace, opens && s.zeros == 0:
		s.Done, s.JSON = true, true
	case opens:
		s.wide = true
	case b == 0:
		// No encoding has more than three between one ASCII character and the next.
		s.zeros++
		s.Done = s.zeros > 3
	case b <= ' ' && b != 1, strings.IndexByte("\xef\xbb\xbf\xfe\xff", b) >= 0:
		s.zeros = 0
	default:
		s.Done = true
	}
}

// Sniff reads just enough of a body to tell whether it might be JSON, and returns the bytes that it has
// read.
func Sniff(body io.Reader) (prefix []byte, maybeJSON bool, _ error) {
	var s Sniffer
	for chunk := make([]byte, 512); !s.Done; {
		n, err := body.Read(chunk)
		prefix = append(prefix, chunk[:n]...)
		if _, _ = s.Write(chunk[:n]); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, false, err
		}
	}
	return prefix, s.JSON, nil
}

// Charset returns the request's character set, or "" if it names none or one that is compatible with
// UTF-8.
func Charset(header http.Header) string {
	for _, found := range charsetPattern.FindAllStringSubmatch(strings.Join(header["Content-Type"], ";"), -1) {
		if name := strings.ToLower(found[1]); name != "utf-8" && name != "utf8" && name != "us-ascii" {
			return name
		}
	}
	return ""
}
