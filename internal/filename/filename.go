// Package filename carries and orders the names of files, which are bytes and
// need not be text.
package filename

import (
	"cmp"
	"strings"
	"unicode/utf8"
)

// Split gives a name the two fields that the API has for it: text, and its bytes
// only if they are not UTF-8.
func Split(name string) (text string, raw []byte) {
	if utf8.ValidString(name) {
		return name, nil
	}
	return strings.ToValidUTF8(name, "\uFFFD"), []byte(name)
}

// Of returns the exact name that a message carries.
func Of(message interface {
	GetPath() string
	GetRawPath() []byte
},
) string {
	return cmp.Or(string(message.GetRawPath()), message.GetPath())
}

// Compare orders clean paths as a walk in sorted order meets them, in which
// "a/b" comes before "a.b".
func Compare(a, b string) int {
	for i := range min(len(a), len(b)) {
		switch {
		case a[i] == b[i]:
		case a[i] == '/':
			return -1
		case b[i] == '/':
			return 1
		default:
			return cmp.Compare(a[i], b[i])
		}
	}
	return cmp.Compare(len(a), len(b))
}

// Within reports whether a clean path is dir, or is under it.
func Within(path, dir string) bool {
	rest, ok := strings.CutPrefix(path, dir)
	return ok && (rest == "" || rest[0] == '/' || dir == "/")
}
