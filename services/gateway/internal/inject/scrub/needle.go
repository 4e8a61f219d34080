// Package scrub masks known values in HTTP responses as they are streamed. Each byte of a value is
// replaced by an asterisk, so that lengths and offsets in the surrounding format stay valid.
package scrub

import (
	"bytes"
	"encoding/base64"
	"slices"
	"strings"
	"unicode/utf8"
)

// minBase64 is the shortest base64 text that is searched for. A shorter one would occur by chance.
const minBase64 = 8

// Needle is a value to search for. Each of its characters matches in any of its escaped forms.
type Needle struct {
	lower      string     // the value in lower case
	parts      [][]string // each is the spellings of one character, or of a plain run
	longest    int        // the length of its longest escaped form
	delimiters delimiters // the kinds of delimiter that it contains
}

// Needles returns needles for a value and for its base64 encoding at each of the three alignments. Basic
// authentication, for example, encodes it after a user name of any length.
func Needles(value string) []*Needle {
	if value == "" {
		return nil
	}
	needles := []*Needle{NewNeedle(value)}
	for lead := range 3 {
		text := base64.RawStdEncoding.EncodeToString([]byte(strings.Repeat(" ", lead) + value))
		// A character at either end may share its six bits with a neighbour.
		if first, end := (lead*8+5)/6, (lead+len(value))*8/6; end-first >= minBase64 {
			needles = append(needles, NewNeedle(text[first:end]))
		}
	}
	return needles
}

// NewNeedle returns a needle for just the value, which must not be empty.
func NewNeedle(value string) *Needle {
	n := &Needle{lower: strings.ToLower(value)}
	for _, b := range []byte(value) {
		n.delimiters |= delimiterOf(b) // Escaped forms contain no delimiters.
	}
	for value != "" {
		size := len(value) - len(strings.TrimLeftFunc(value, isUnescaped))
		part := []string{value[:size]}
		if size == 0 {
			_, size = utf8.DecodeRuneInString(value)
			part = spellings(value[:size])
		}
		n.parts = append(n.parts, part)
		n.longest += len(slices.MaxFunc(part, func(a, b string) int { return len(a) - len(b) }))
		value = value[size:]
	}
	return n
}

// find reports each occurrence in data, overlapping ones too.
func (n *Needle) find(data []byte, found func(start, end int)) {
	for _, spelling := range n.parts[0] {
		first := []byte(spelling)
		for at := 0; ; at++ {
			skip := bytes.Index(data[at:], first)
			if skip < 0 {
				break
			}
			at += skip
			if end := n.matchRest(data, at+len(first)); end > 0 {
				found(at, end)
			}
		}
	}
}

// matchRest matches all parts but the first from an offset. It returns where the
// longest match ends, or 0.
func (n *Needle) matchRest(data []byte, from int) int {
	// One spelling may be a prefix of another, as % is of %25, so track several candidate matches.
	ends, next := append(make([]int, 0, 4), from), make([]int, 0, 4)
	for _, part := range n.parts[1:] {
		for _, at := range ends {
			for _, spelling := range part {
				if end := at + len(spelling); end <= len(data) && string(data[at:end]) == spelling && !slices.Contains(next, end) {
					next = append(next, end)
				}
			}
		}
		if len(next) == 0 {
			return 0
		}
		ends, next = next, ends[:0]
	}
	return slices.Max(ends)
}
