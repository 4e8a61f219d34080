package upstream

import (
	"errors"
	"fmt"
	"net/url"
	"path"
	"strings"
)

const (
	unreserved = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~"
	// reserved characters may appear unescaped in a path, and may mean something else when escaped.
	reserved = "/!$&'()*+,;=:@[]"
)

// IsNormalPath reports whether NormalisePath would leave an escaped path as it is.
func IsNormalPath(raw string) bool {
	normal, err := NormalisePath(raw)
	return err == nil && normal == raw
}

// NormalisePath returns the canonical form of an escaped path: only necessary escapes, in upper
// case, and no empty or dot segments. It refuses a path in which some servers would still find a
// "..".
func NormalisePath(raw string) (string, error) {
	if !strings.HasPrefix(raw, "/") {
		return "", errors.New("the path must begin with a slash")
	}
	var normalised strings.Builder
	for i := 0; i < len(raw); i++ {
		char, escaped := raw[i], raw[i] == '%'
		if escaped {
			decoded, err := url.PathUnescape(raw[i:min(i+3, len(raw))])
			if err != nil {
				return "", errors.New("the path has a malformed escape")
			}
			char, i = decoded[0], i+2
		}
		switch {
		case char == 0:
			return "", errors.New("the path holds a zero byte")
		case strings.IndexByte(unreserved, char) >= 0, !escaped && strings.IndexByte(reserved, char) >= 0:
			normalised.WriteByte(char)
		default:
			fmt.Fprintf(&normalised, "%%%02X", char)
		}
	}
	whole := normalised.String()
	clean := path.Clean(whole)
	if last := whole[strings.LastIndexByte(whole, '/'):]; clean != "/" && (last == "/" || last == "/." || last == "/..") {
		clean += "/"
	}

	decoded, _ := url.PathUnescape(clean)
	for segment := range strings.FieldsFuncSeq(decoded, func(r rune) bool { return r == '/' || r == '\\' }) {
		if name, _, _ := strings.Cut(segment, ";"); name == ".." {
			return "", errors.New(`the path hides a ".." behind an escaped slash, a backslash or a semicolon`)
		}
	}
	return clean, nil
}
