package mcp

import (
	"encoding/json"
	"net/http"
	"strings"
)

// refusedCode is in the range that JSON-RPC reserves for servers, and is not used by MCP.
const refusedCode = -32090

// Refuse answers every request in the body with an explanation. A tool call gets a failed result, which
// the client shows to its model without dropping the connection. If the client would not read such a
// response, Refuse writes nothing and returns false.
func (b *Body) Refuse(w http.ResponseWriter, in *http.Request, explanation string) bool {
	var answers []any
	for _, message := range b.messages {
		answer := map[string]any{"jsonrpc": "2.0", "id": message["id"]}
		switch {
		case message["id"] == nil || message["method"] == nil:
			continue
		case message["method"] == callMethod:
			answer["result"] = map[string]any{"isError": true, "content": []any{map[string]any{"type": "text", "text": explanation}}}
		default:
			answer["error"] = map[string]any{"code": refusedCode, "message": explanation}
		}
		answers = append(answers, answer)
	}
	// MCP's older SSE transport reads results from a separate stream, and only checks this response's
	// status.
	if len(answers) == 0 || !strings.Contains(strings.Join(in.Header["Accept"], ","), "text/event-stream") {
		return false
	}
	var whole any = answers
	if !b.batch {
		whole = answers[0]
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(whole) // The guest may have gone.
	return true
}
