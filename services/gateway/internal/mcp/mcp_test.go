package mcp

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const call = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"rm","arguments":{"path":"/"}}}`

func changed(old, replacement string) string { return strings.Replace(call, old, replacement, 1) }

func widen(before, after string) (text string) {
	for _, r := range " " + call {
		text += before + string(r) + after
	}
	return text
}

func TestCallsAreFound(t *testing.T) {
	for text, calls := range map[string]int{
		call:                                   1,
		changed("tools/", `\u0074ools\/`):      1,
		changed("method", `\u006dethod`):       1,
		"[" + call + `,{"id":2},` + call + "]": 2,
		changed("tools/call", "tools/list"):    0,
		`{"a":1,"a":{"method":"tools/call"}}`:  0,
		"{\"a\":1}\n{\"a\":2}":                 0,
	} {
		body, err := Parse([]byte(text))
		require.NoError(t, err, text)
		if assert.Equal(t, calls == 0, body == nil, text) && body != nil {
			assert.Len(t, body.Calls, calls)
			assert.Equal(t, &Call{Tool: "rm", Arguments: map[string]any{"path": "/"}}, body.Calls[0])
		}
	}
}

func TestAmbiguousBodiesAreRefused(t *testing.T) {
	for _, text := range []string{
		changed(`"id"`, `"method":"ping","id"`), changed(`"params"`, `"method":"ping","params"`),
		changed(`"name"`, `"NAME":"ls","name"`), changed(`"path"`, `"Path":"/tmp","path"`),
		changed("method", "Method"), changed("params", "paramſ"), changed("arguments", "Arguments"), changed("method", `method\u0000`),
		changed("tools/call", "Tools/Call"), changed(`"tools/call"`, `["tools/call"]`), changed(`"rm"`, `["rm"]`), changed(`rm`, `rm\u0000`),
		changed(`{"path":"/"}`, `"{}"`), changed(`"/"`, "1e99999"), changed(`"/"`, "NaN"), changed(`"/"`, "\"\xff\""),
		changed(`"/"`, strings.Repeat("[", maxDepth)+strings.Repeat("]", maxDepth)), changed(`"/"`, `"`+strings.Repeat("x", maxBytes)+`"`),
		"[[" + call + "]]", "[" + strings.Repeat("{},", maxMessages) + call + "]",
		"{}" + call, call + "x", "\ufeff" + call, "/**/" + call, strings.Repeat(" ", 2*maxLeadingSpace) + "#\n" + call,
		widen("", "\x00"), widen("\x00", ""), "\xff\xfe\x00\x00" + widen("", "\x00\x00\x00"), widen("\x00\x00\x00", ""), "\x00\x00\xfe\xff" + widen("\x00\x00\x00", ""),
	} {
		_, maybeJSON, err := Sniff(iotest.OneByteReader(strings.NewReader(text)))
		require.NoError(t, err)
		assert.True(t, maybeJSON, "%.200q", text)
		_, err = Parse([]byte(text))
		assert.Error(t, err, "%.200q", text)
	}
}

func TestOtherBodiesAreRecognisedByTheirFirstBytes(t *testing.T) {
	for _, text := range []string{"a", "\x1f\x8b", "\x00\x00\x00\x00", "\x00\x00\x00{\x10", "\x01"} {
		prefix, maybeJSON, err := Sniff(iotest.OneByteReader(strings.NewReader(text + call)))
		require.NoError(t, err)
		assert.False(t, maybeJSON, "%q", text)
		assert.Equal(t, text, string(prefix))
	}
	assert.Equal(t, "utf-7", Charset(http.Header{"Content-Type": {`a/b; charset=utf-8`, `a/b; Charset="UTF-7"`}}))
}

func TestARetryHasTheSameIdentity(t *testing.T) {
	identity := func(text string) string {
		body, err := Parse([]byte(text))
		require.NoError(t, err)
		return body.Identity()
	}
	assert.Equal(t, identity(call), identity(changed(`"id":1`, `"id": "two"`)))
	assert.Equal(t, identity(changed(`"name"`, `"_meta":{"progressToken":1},"name"`)), identity(changed(`"name"`, `"_meta":{"progressToken":2},"name"`)))
	assert.NotEqual(t, identity(call), identity(changed(`"/"`, `"/tmp"`)))
}

func TestARefusedBatchIsAnsweredInFull(t *testing.T) {
	body, err := Parse([]byte("[" + call + `,{"id":"b","method":"ping"},{"method":"notifications/initialized"}]`))
	require.NoError(t, err)
	w, in := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", new(bytes.Buffer))
	require.False(t, body.Refuse(w, in, "no"))
	in.Header.Set("Accept", "application/json, text/event-stream")
	require.True(t, body.Refuse(w, in, "no"))
	assert.JSONEq(t, `[{"jsonrpc":"2.0","id":1,"result":{"isError":true,"content":[{"type":"text","text":"no"}]}},
		{"jsonrpc":"2.0","id":"b","error":{"code":-32090,"message":"no"}}]`, w.Body.String())
}
