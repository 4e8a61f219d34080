package egress

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// slowSite signals each request on asked, and responds once answer is closed.
func (r *rig) slowSite() (h *host, asked, answer chan struct{}) {
	asked, answer = make(chan struct{}, 8), make(chan struct{})
	return r.site(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		asked <- struct{}{}
		select {
		case <-answer:
			fmt.Fprint(w, "at last")
		case <-req.Context().Done():
		}
	})), asked, answer
}

// requestInBackground starts curl with no timeout and no keepalive, and saves how it exits.
func (s session) requestInBackground(h *host) {
	_, err := s.Start(s.ctx, s.id, bash("set +e; curl -sS --http1.1 --no-keepalive "+h.url("/")+" >outcome 2>&1; echo ' exit' $? >>outcome"))
	require.NoError(s.t, err)
}

func (s session) awaitPause() {
	s.eventually(func(c *assert.CollectT) {
		response, err := s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id})
		require.NoError(c, err)
		assert.Equal(c, v1.SessionState_SESSION_STATE_PAUSED, response.GetSession().GetState())
	})
}

func TestARequestInFlightKeepsASessionAwake(t *testing.T) {
	r := shared(t)
	h, asked, answer := r.slowSite()
	s := r.create("--allow", h.name)
	s.requestInBackground(h)
	<-asked
	r.eventually(func(c *assert.CollectT) {
		assert.Contains(c, r.coppice("inspect", s.id), "a network request in flight")
	})
	r.coppice("update", s.id, "--idle-pause", "1s")
	r.create("--idle-pause", "4s").awaitPause()
	assert.NotContains(t, r.coppice("events", s.id), "paused")

	close(answer)
	s.awaitPause()
	assert.Equal(t, "at last exit 0", s.sh("cat outcome"))
}

func TestAServerThatIsConnectedToTheOutsideStaysAwake(t *testing.T) {
	r := shared(t)
	h := r.site(http.NotFoundHandler())
	s := r.create("--allow", h.name)
	_, err := s.Start(s.ctx, s.id, bash(fmt.Sprintf(`exec python3 -c '
import http.client, socket, urllib.parse
server = socket.create_server(("127.0.0.1", 8000))
kept = http.client.HTTPSConnection(urllib.parse.urlsplit("%s").netloc)
kept.request("GET", "/")
kept.getresponse().read()
open("answered", "w").write("yes")
server.accept()'`, h.url("/"))))
	require.NoError(t, err)
	s.await("cat answered", "yes")
	r.eventually(func(c *assert.CollectT) { assert.Contains(c, r.coppice("inspect", s.id), "an open connection") })
}

func TestConnectionsThatAForkOrRestoreBreaksAreReset(t *testing.T) {
	r := shared(t)
	h, asked, _ := r.slowSite()
	s := r.create("--allow", h.name)
	s.requestInBackground(h)
	<-asked

	assert.Contains(t, s.fork().await("cat outcome", "exit"), "reset")
	assert.Empty(t, s.sh("cat outcome"), "the parent's connection must stay open")
	r.coppice("suspend", s.id)
	assert.Contains(t, s.await("cat outcome", "exit"), "reset")
}
