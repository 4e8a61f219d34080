package egress

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

// In these tests each side sends only after it has received from the other, so they would
// hang if the gateway buffered.

const allEvents = "data: 1\ndata: 2\ndata: 3"

// lockstep sends three events at /events, and after each waits for a request to /next.
func lockstep() http.Handler {
	next, mux := make(chan struct{}, 1), http.NewServeMux()
	mux.HandleFunc("/next", func(http.ResponseWriter, *http.Request) { next <- struct{}{} })
	mux.HandleFunc("/events", func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		for i := range 3 {
			fmt.Fprintf(w, "data: %d\n\n", i+1)
			_ = http.NewResponseController(w).Flush()
			select {
			case <-next:
			case <-req.Context().Done():
				return
			}
		}
	})
	return readBodyFirst(mux)
}

// readBodyFirst reads an upload before it answers. Otherwise an HTTP/2 stream is reset after
// the answer, which Debian 12's curl treats as a failure.
func readBodyFirst(handler http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		_, _ = io.Copy(io.Discard, req.Body)
		handler.ServeHTTP(w, req)
	}
}

// followEvents is a script that prints the events of lockstep.
func (h *host) followEvents(flags string) string {
	return fmt.Sprintf(`curl -sSfN %[1]s %[2]s/events | while read -r line; do [ -z "$line" ] || { echo "$line"; curl -sSf %[1]s %[2]s/next; }; done`, flags, h.url(""))
}

func TestEachVersionOfHTTPStreams(t *testing.T) {
	r := shared(t)
	events := r.site(lockstep())
	versions := r.site(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		sum := sha256.New()
		_, _ = io.Copy(sum, req.Body)
		fmt.Fprintf(w, "%s %x", req.Proto, sum.Sum(nil))
	}))
	s := r.create("--allow", events.name, "--allow", versions.name)
	sum := s.sh("head -c 4M /dev/urandom | tee upload | sha256sum | cut -c -64")
	for flag, version := range map[string]string{"--http1.1": "HTTP/1.1 ", "--http2": "HTTP/2.0 "} {
		assert.Equal(t, allEvents, s.sh(events.followEvents(flag)), flag)
		assert.Equal(t, version+sum, s.sh("curl -sS -T - "+flag+" "+versions.url("/")+" <upload"))
	}
}

// serveGreetingFirst greets each connection as a database would, and answers its input once that has ended.
func serveGreetingFirst(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err == nil {
			fmt.Fprintln(conn, "ready")
			input, _ := io.ReadAll(conn)
			fmt.Fprintf(conn, "got %x\n", input)
			_ = conn.Close()
		}
	}
}

func TestOpaqueTCPAndTLSAreAllowedByHostAndPort(t *testing.T) {
	r := shared(t)
	database, pinned := r.host(), r.site(greeter)
	go serveGreetingFirst(database.listeners[5432])
	s := r.create("--allow", "tcp://"+database.name+":5432", "--allow", "tcp://"+pinned.name+":443", "--allow", database.name+":8443")

	assert.Equal(t, "ready\ngot 00ff16", s.sh(fmt.Sprintf(`python3 -c '
import socket
conn = socket.create_connection((%q, 5432))
lines = conn.makefile()
print(lines.readline(), end="")
conn.sendall(b"\x00\xff\x16")
conn.shutdown(socket.SHUT_WR)
print(lines.read())'`, database.name)))

	raw := func(port int) string {
		return s.sh(fmt.Sprintf(`exec 3<>/dev/tcp/%s/%d; printf '\0\1' >&3; head -n 1 <&3`, database.name, port))
	}
	assert.Contains(t, raw(80), "port 80 of "+database.name+" is not allowed")
	assert.Contains(t, raw(8443), "(rule: http-only)")

	// The guest sees the host's own certificate, and not the gateway's.
	_, code := s.try("curl -sS " + pinned.url("/"))
	assert.Equal(t, 60, code, "curl's code for a certificate that it does not trust")
	r.coppice("cp", r.internet.caFile, s.id+":own.pem")
	assert.Equal(t, greeting, s.sh("curl -sS --cacert own.pem "+pinned.url("/")))

	output, code := s.try(fmt.Sprintf("curl -sS --cacert own.pem --connect-to ::%s: https://other.%s", pinned.name, domain))
	assert.Equal(t, 35, code, "a handshake for another name must fail: %s", output)
}
