// Package textfile reads the text that people save, as it would be had they saved it on Linux.
package textfile

import (
	"bytes"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode drops a byte order mark, turns what that marks as UTF-16 into UTF-8, and ends
// lines with LF. All other bytes stay as they are.
func Decode(saved []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), saved) // It replaces what it cannot decode.
	return bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
}

// Read returns a file, decoded.
func Read(path string) ([]byte, error) {
	saved, err := os.ReadFile(path)
	return Decode(saved), err
}
