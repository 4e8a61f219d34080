package mcp

import (
	"encoding/json"
	"fmt"
)

// maxCancellation is above the size of any notice that a client sends.
const maxCancellation = 4 << 10

// Cancelled returns the id of the request that a body gives up, if that is what it does.
// Some clients say so at a timeout, and leave the request itself open.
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

// ID is the first message's, as Cancelled would return it.
func (b *Body) ID() string { return fmt.Sprint(b.messages[0]["id"]) }
