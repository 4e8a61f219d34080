// Package textfiletest encodes text the way Windows tools do.
package textfiletest

import (
	"encoding/binary"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// OnWindows returns text in each Windows encoding, by name. It returns nil if text is not valid
// UTF-8, or already has a carriage return or a byte order mark.
func OnWindows(text string) map[string][]byte {
	if !utf8.ValidString(text) || strings.ContainsAny(text, "\r\ufeff") {
		return nil
	}
	text = strings.ReplaceAll(text, "\n", "\r\n")
	var little, big []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		little, big = binary.LittleEndian.AppendUint16(little, unit), binary.BigEndian.AppendUint16(big, unit)
	}
	return map[string][]byte{"CRLF": []byte(text), "UTF-8 with a mark": []byte("\ufeff" + text), "UTF-16LE": little, "UTF-16BE": big}
}
