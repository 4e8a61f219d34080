package scrub

import (
	"fmt"
	"slices"
	"unicode/utf16"
	"unicode/utf8"
)

// isUnescaped reports whether encoders leave a character as it is.
func isUnescaped(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '-' || r == '_' || r == '.'
}

var shortEscapes = map[rune][]string{
	' ':  {"+"},
	'"':  {`\"`, "&quot;"},
	'\'': {`\'`, "&apos;"},
	'&':  {"&amp;"},
	'<':  {"&lt;"},
	'>':  {"&gt;"},
	'/':  {`\/`},
	'\\': {`\\`},
	'\b': {`\b`},
	'\f': {`\f`},
	'\n': {`\n`},
	'\r': {`\r`},
	'\t': {`\t`},
}

// spellings returns the ways to write one character in a URL, in JSON and in HTML. Encoders differ in
// which characters they escape, so the character itself is included.
func spellings(char string) []string {
	r, _ := utf8.DecodeRuneInString(char)
	all := append([]string{char, fmt.Sprintf("&#%d;", r), fmt.Sprintf("&#%03d;", r)}, shortEscapes[r]...)
	for _, hex := range []string{"x", "X"} {
		var inURL, inJSON string
		for _, b := range []byte(char) {
			inURL += fmt.Sprintf("%%%02"+hex, b)
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			inJSON += fmt.Sprintf(`\u%04`+hex, unit)
		}
		all = append(all, inURL, inJSON, fmt.Sprintf("&#x%"+hex+";", r))
	}
	slices.Sort(all)
	return slices.Compact(all)
}
