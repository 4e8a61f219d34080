package headercase

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type readerConn struct {
	net.Conn
	from io.Reader
}

func (c readerConn) Read(p []byte) (int, error) { return c.from.Read(p) }

func TestOnlyTheFinalHeaderGivesNamesTheirCase(t *testing.T) {
	const stream = "HTTP/1.1 100 Continue\r\nx-INTERIM: 0\r\n\r\n" +
		"HTTP/1.1 200 OK\r\nETag: 1\r\nX-Interim: 2\r\nX-Body: 3\r\ncontent-length: 11\r\n\r\nx-body: 4\r\n"
	for _, from := range []io.Reader{strings.NewReader(stream), iotest.OneByteReader(strings.NewReader(stream))} {
		conn := &Conn{Conn: readerConn{from: from}}
		recording, buffered := conn.Record(), bufio.NewReader(conn)
		var header http.Header
		for range 2 {
			response, err := http.ReadResponse(buffered, nil)
			require.NoError(t, err)
			require.NoError(t, response.Body.Close())
			header = response.Header
		}
		recording.Restore(header)
		var written strings.Builder
		require.NoError(t, header.Write(&written))
		assert.Equal(t, "Content-Length: 11\r\nETag: 1\r\nX-Body: 3\r\nX-Interim: 2\r\n", written.String())
	}
}

func TestARecordingIsBounded(t *testing.T) {
	conn := &Conn{Conn: readerConn{from: strings.NewReader(strings.Repeat("a: b\r\n", maxRecorded))}}
	recording := conn.Record()
	_, err := io.Copy(io.Discard, conn)
	require.NoError(t, err)
	assert.Len(t, recording.text, maxRecorded)
}
