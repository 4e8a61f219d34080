package enforcer

import (
	"fmt"
	"strings"
	"unicode/utf8"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// maxRecordedPath is the length to which a path is truncated in an audit record.
const maxRecordedPath = 2048

// Action is what a guest is trying to do.
type Action string

// The actions, as policies see them.
const (
	Lookup  Action = "lookup"
	Connect Action = "connect"
	Request Action = "request"
)

var auditActions = map[Action]coppicev1.AuditAction{
	Lookup:  coppicev1.AuditAction_AUDIT_ACTION_LOOKUP,
	Connect: coppicev1.AuditAction_AUDIT_ACTION_CONNECT,
	Request: coppicev1.AuditAction_AUDIT_ACTION_REQUEST,
}

// Query holds everything that a decision depends on, apart from the session's rules. Its strings are
// validated, canonical ASCII, apart from a verbatim path.
type Query struct {
	Action Action
	Host   string
	Port   uint16
	// Opaque is for connections.
	Opaque bool
	// Scheme, Method and Path are for requests.
	Scheme, Method, Path string
	WebSocket            bool
	// Verbatim means that Path is as the guest sent it, and is not in normal form. Servers differ in what
	// they take such a path to mean, so no rule may judge it.
	Verbatim bool
}

// Record returns the audit record of a decision.
func (q Query) Record(decision *coppicev1.Decision) *coppicev1.AuditRecord {
	// Clone the strings, so that the record does not keep the whole request line in memory.
	return &coppicev1.AuditRecord{
		Action: auditActions[q.Action], Decision: decision, Host: q.Host, Port: uint32(q.Port),
		Method: strings.Clone(q.Method), Path: recordedPath(q.Path),
	}
}

// recordedPath returns a truncated copy of a path, with the bytes that are not ASCII escaped.
func recordedPath(path string) string {
	var text strings.Builder
	text.Grow(min(len(path), maxRecordedPath))
	for i := 0; i < len(path) && text.Len() < maxRecordedPath; i++ {
		if path[i] < utf8.RuneSelf {
			text.WriteByte(path[i])
		} else {
			fmt.Fprintf(&text, "%%%02X", path[i])
		}
	}
	return text.String()
}

// input returns the query's part of a policy's input.
func (q Query) input() map[string]any {
	input := map[string]any{"action": string(q.Action), "host": q.Host}
	switch q.Action {
	case Connect:
		input["port"], input["opaque"] = int(q.Port), q.Opaque
	case Request:
		input["port"], input["scheme"], input["method"], input["path"] = int(q.Port), q.Scheme, q.Method, q.Path
		input["websocket"] = q.WebSocket
	}
	return input
}
