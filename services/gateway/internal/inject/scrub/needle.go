// Package scrub takes known values out of HTTP responses as they stream by. A value
// is overwritten with as many asterisks as it had bytes, so that lengths and offsets
// in whatever format surrounds it stay true.
package scrub

import (
	"bytes"
	"encoding/base64"
	"slices"
	"strings"
	"unicode/utf8"
)

// minBase64 is the least of a value's base64 that is worth looking for. Less would
// turn up by chance.
const minBase64 = 8

// Needle is a value to look for, with each of its characters in any spelling.
type Needle struct {
	folded  string     // the value in lower case
	parts   [][]string // each is the spellings of one character, or of a plain run
	longest int        // the most bytes that it can take up
	breaks  breaks     // those that it holds
}

// Needles are a value and its base64, wherever in a longer text that was encoded
// it stood: Basic authentication puts it after a user name of any length.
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

// NewNeedle is a value alone, which must not be empty.
func NewNeedle(value string) *Needle {
	n := &Needle{folded: strings.ToLower(value)}
	for _, b := range []byte(value) {
		n.breaks |= breakOf(b) // Its other spellings hold none.
	}
	for value != "" {
		size := len(value) - len(strings.TrimLeftFunc(value, plain))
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
			if end := n.follow(data, at+len(first)); end > 0 {
				found(at, end)
			}
		}
	}
}

// follow matches all parts but the first from an offset. It returns where the
// longest match ends, or 0.
func (n *Needle) follow(data []byte, from int) int {
	// One spelling may begin another, as % does %25, so several ways can be open.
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
