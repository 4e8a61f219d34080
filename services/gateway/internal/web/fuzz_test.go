package web

import (
	"bufio"
	"bytes"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

func TestAQueryWithoutAValueIsNotRecordedAsAName(t *testing.T) {
	assert.Equal(t, []string{"a", "b"}, queryNames("a=1&c2VjcmV0dmFsdWU=&c2VjcmV0dg==&bare&b=Yg=="))
}

// An accepted request must give the same query after it is sent and parsed again.
func FuzzRequest(f *testing.F) {
	for _, start := range []string{"GET /a/../%62?c=d&e", "POST http://API.test:80//a%2f|", "GET /?\xff=1", "GET //other.test/\xff{%2f}", "GET /a#b|%00", "OPTIONS *", "GET x:y", "CONNECT a:1"} {
		f.Add(start + " HTTP/1.1\r\nHost: api.test\r\nConnection: upgrade, host\r\nUpgrade: h2c\r\n\r\n")
	}
	conn := &Conn{Host: "api.test", Port: 80}
	f.Fuzz(func(t *testing.T, text string) {
		in, err := http.ReadRequest(bufio.NewReader(strings.NewReader(text)))
		if err != nil {
			return
		}
		q, refusal := parseQuery(conn, in)
		record := q.Record(nil)
		record.QueryNames = queryNames(in.URL.RawQuery)
		_, err = proto.Marshal(record)
		require.NoError(t, err)

		var sent bytes.Buffer
		if refusal != nil || outgoing(t.Context(), in, q, in.Body).Write(&sent) != nil {
			return
		}
		received, err := http.ReadRequest(bufio.NewReader(&sent))
		require.NoError(t, err)
		path, _, _ := strings.Cut(received.RequestURI, "?")
		require.Equal(t, q.Path, strings.TrimPrefix(path, "http://"+received.Host))
		again, refusal := parseQuery(conn, received)
		require.Nil(t, refusal)
		require.Equal(t, q, again)
		require.Contains(t, []string{"", "websocket"}, received.Header.Get("Upgrade"))
	})
}
