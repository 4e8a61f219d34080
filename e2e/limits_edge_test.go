//go:build long

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// padded is a JSON object with so many bytes.
func padded(object string, size int) string { return strings.Repeat(" ", size-len(object)) + object }

// headerServer answers /N with a header of N bytes.
const headerServer = `
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nX: ".ljust(int(self.path[1:]) - 4, b"x") + b"\r\n\r\nserved")
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()
http.server.HTTPServer(("127.0.0.1", 49999), Handler).serve_forever()`

func TestTheLimitsOfE2BRequests(t *testing.T) {
	s := shared(t).createForE2B()
	setTimeout := func(body string) edgeAnswer { return s.askEdge(http.MethodPost, "/sandboxes/"+s.id+"/timeout", body) }
	setTimeout(padded(`{"timeout": 600}`, 2*units.MiB)).is(http.StatusNoContent, "")
	setTimeout(padded(`{"timeout": 600}`, 2*units.MiB+1)).is(http.StatusBadRequest, "2 MiB")
	setTimeout(fmt.Sprintf(`{"timeout": %d}`, 366*24*3600)).is(http.StatusNoContent, "")
	setTimeout(fmt.Sprintf(`{"timeout": %d}`, 366*24*3600+1)).is(http.StatusBadRequest, "a year")

	s.envd("process.Process/List", padded("{}", 32*units.MiB)).is(http.StatusOK, "")
	s.envd("process.Process/List", padded("{}", 32*units.MiB+1)).is(http.StatusTooManyRequests, "larger than")

	s.start(&v1.Command{Args: []string{"python3", "-S", "-c", headerServer}})
	s.awaitScript("curl -s localhost:49999/99")
	s.post("49999", "/99", padded("{}", 16*units.MiB)).is(http.StatusOK, "served")
	s.post("49999", "/99", padded("{}", 16*units.MiB+1)).is(http.StatusBadRequest, "16 MiB")

	s.post("49999", fmt.Sprint("/", 256*units.KiB), "{}").is(http.StatusOK, "served")
	s.post("49999", fmt.Sprint("/", 256*units.KiB+1), "{}").is(http.StatusBadGateway, "headers exceeded")
	s.askEdge(http.MethodGet, "/sandboxes/"+s.id, "", "X", strings.Repeat("x", 64*units.KiB)).is(http.StatusOK, s.id)
	s.askEdge(http.MethodGet, "/sandboxes/"+s.id, "", "X", strings.Repeat("x", 68*units.KiB)).is(http.StatusRequestHeaderFieldsTooLarge, "")
}

func TestTheLimitsOfMCPAnswers(t *testing.T) {
	s := shared(t).create()
	call := func(tool, name, value string) string {
		return s.askEdge(http.MethodPost, "/mcp",
			fmt.Sprintf(`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": %q, "arguments": {"session": %q, %q: %q}}}`, tool, s.id, name, value),
			"Accept", "application/json, text/event-stream").is(http.StatusOK, "result")
	}
	run := func(size int) string { return call("run", "command", fmt.Sprintf("yes | head -c %d | tee file", size)) }
	assert.NotContains(t, run(16*units.KiB), "left out")
	assert.NotContains(t, call("read", "path", "file"), "goes on")
	assert.Contains(t, run(16*units.KiB+1), "its first 16385 bytes")
	assert.Contains(t, call("read", "path", "file"), "the offset 16384")
	for _, size := range []int{8 * units.MiB, 8*units.MiB + 1} {
		assert.Contains(t, run(size), fmt.Sprintf("has %d bytes", size))
		assert.Equal(t, fmt.Sprint(8*units.MiB), s.sh("wc -c </dev/shm/coppice-output.log"))
	}
}

func TestTheLimitsOfTextDiffs(t *testing.T) {
	s := shared(t).create()
	before := s.snapshot(disk)
	s.sh("for size in 1048576 1048577 8388608 8388609; do head -c $size /dev/zero | tr '\\0' x >$size; done")
	after := s.snapshot(disk)

	inConsole := func(name string) edgeAnswer {
		return s.askEdge(http.MethodGet, fmt.Sprintf("/api/patch?session=%s&to=%s&path=/home/user/%s", s.id, after, name), "", "Host", "console."+s.Config.Edge.Domain)
	}
	inConsole("1048576").is(http.StatusOK, "+xxx")
	inConsole("1048577").is(http.StatusConflict, "over 1 MiB")
	assert.True(t, strings.Contains(s.cli("diff", s.id, before, after, "--", "8388608"), "+xxx"))
	assert.Regexp(t, `^added +/home/user/8388609 \(over 8.*not compared\)$`, s.cli("diff", s.id, before, after, "--", "8388609"))
}
