// Package mcp finds the MCP tool calls in the body of a request. A host may read a body
// more leniently than the gateway, so one that could be read in two ways is refused.
package mcp

import (
	"errors"
	"io"
	"net/http"
	"regexp"
	"strings"
)

// maxLead is how much blank space a body may begin with before it is taken for JSON.
const maxLead = 1024

var charsetPattern = regexp.MustCompile(`(?i)charset[^=;]*=\s*"?([^;",\s]*)`)

// Sniffer tells from a body's first bytes whether some parser might take it for JSON:
// after a byte order mark or a comment, or in UTF-16 or UTF-32.
type Sniffer struct {
	seen, zeros int
	// wide says that zeros came before the opening character, so that one must follow.
	wide bool
	// Sure says that JSON holds the answer.
	Sure, JSON bool
}

// Write takes the next bytes.
func (s *Sniffer) Write(p []byte) (int, error) {
	for i := 0; i < len(p) && !s.Sure; i++ {
		s.take(p[i])
	}
	return len(p), nil
}

func (s *Sniffer) take(b byte) {
	s.seen++
	switch opens := strings.IndexByte("{[/", b) >= 0; {
	case s.wide:
		s.Sure, s.JSON = true, b == 0
	case s.seen > maxLead, opens && s.zeros == 0:
		s.Sure, s.JSON = true, true
	case opens:
		s.wide = true
	case b == 0:
		// No encoding has more than three between one ASCII character and the next.
		s.zeros++
		s.Sure = s.zeros > 3
	case b <= ' ' && b != 1, strings.IndexByte("\xef\xbb\xbf\xfe\xff", b) >= 0:
		s.zeros = 0
	default:
		s.Sure = true
	}
}

// Sniff reads no more of a body than it takes to tell whether it might be JSON.
func Sniff(body io.Reader) (lead []byte, mightBe bool, _ error) {
	var s Sniffer
	for piece := make([]byte, 512); !s.Sure; {
		n, err := body.Read(piece)
		lead = append(lead, piece[:n]...)
		if _, _ = s.Write(piece[:n]); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, false, err
		}
	}
	return lead, s.JSON, nil
}

// Charset returns a character set other than UTF-8 that a request names, if it does.
func Charset(header http.Header) string {
	for _, found := range charsetPattern.FindAllStringSubmatch(strings.Join(header["Content-Type"], ";"), -1) {
		if name := strings.ToLower(found[1]); name != "utf-8" && name != "utf8" && name != "us-ascii" {
			return name
		}
	}
	return ""
}
