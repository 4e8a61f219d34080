package mcp

import (
	"bytes"
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
)

// lenientCalls lists the tools that a host would call, if like Go it ignores the case of keys,
// takes the last of a repeated one, and stops at the first value's end.
func lenientCalls(text []byte) (tools []string) {
	type message struct {
		Method string
		Params struct{ Name string }
	}
	batch := make([]message, 1)
	if bytes.HasPrefix(bytes.TrimSpace(text), []byte("[")) {
		_ = decoder(text).Decode(&batch) // It fills in what it can.
	} else {
		_ = decoder(text).Decode(&batch[0])
	}
	for _, m := range batch {
		if m.Method == callMethod {
			tools = append(tools, m.Params.Name)
		}
	}
	return tools
}

// A body is refused, or the calls that are found in it are those that a host would find.
func FuzzParse(f *testing.F) {
	for _, text := range []string{
		call, " [" + call + `,{"id":2,"method":"ping"}]`, changed("tools/", `\u0074ools\/`), changed("method", "Method"),
		changed(`"name"`, `"_meta":{"progressToken":1},"name"`), changed(`"id"`, `"method":"ping","id"`), call + "x",
	} {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		want := lenientCalls(text)
		_, maybeJSON, err := Sniff(bytes.NewReader(text))
		require.NoError(t, err)
		require.True(t, maybeJSON || len(want) == 0)
		body, err := Parse(text)
		if err != nil {
			return
		}
		var found []string
		if body != nil {
			for _, call := range body.Calls {
				found = append(found, call.Tool)
			}
			require.True(t, json.Valid([]byte(body.Identity())))
		}
		require.Equal(t, want, found)
	})
}
