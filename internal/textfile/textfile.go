// Package textfile reads user-edited text files, whatever their encoding and line endings.
package textfile

import (
	"bytes"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode removes a byte order mark, converts UTF-16 with such a mark to UTF-8, and converts CRLF to
// LF. All other bytes are unchanged.
func Decode(saved []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), saved) // It replaces what it cannot decode.
	return bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
}

// Read reads and decodes a file.
func Read(path string) ([]byte, error) {
	saved, err := os.ReadFile(path)
	return Decode(saved), err
}
