// Package filename encodes and compares file names, which are bytes and need not be valid UTF-8.
package filename

import (
	"cmp"
	"strings"
	"unicode/utf8"
)

// ToFields converts a name to the API's two fields: text, and raw bytes that are set only if the
// name is not valid UTF-8.
func ToFields(name string) (text string, raw []byte) {
	if utf8.ValidString(name) {
		return name, nil
	}
	return strings.ToValidUTF8(name, "\uFFFD"), []byte(name)
}

// FromMessage returns the exact name in a message's path and raw_path fields.
func FromMessage(message interface {
	GetPath() string
	GetRawPath() []byte
},
) string {
	return cmp.Or(string(message.GetRawPath()), message.GetPath())
}

// Compare orders clean paths as a sorted directory walk visits them, so "a/b" comes before "a.b".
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
