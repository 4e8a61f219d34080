package mcp

import (
	"encoding/json"
	"fmt"
)

// maxCancellation is larger than any cancellation notice that a client sends.
const maxCancellation = 4 << 10

// Cancelled returns the id of the cancelled request if the body is a cancellation notice. Some clients
// send one at a timeout, and leave the request itself open.
func Cancelled(text []byte) (id string, ok bool) {
	var notice struct {
		Method string `json:"method"`
		Params struct {
			RequestID json.RawMessage `json:"requestId"`
		} `json:"params"`
	}
	var value any
	if len(text) > maxCancellation || json.Unmarshal(text, &notice) != nil || notice.Method != "notifications/cancelled" || decoder(notice.Params.RequestID).Decode(&value) != nil {
		return "", false
	}
	return fmt.Sprint(value), true
}

// ID returns the first message's id, in the form that Cancelled uses.
func (b *Body) ID() string { return fmt.Sprint(b.messages[0]["id"]) }
