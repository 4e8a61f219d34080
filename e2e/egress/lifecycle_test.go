package egress

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// download is a host that sends one response slowly, until it is told to end it.
type download struct {
	*host
	end chan struct{}
	sum chan string
}

func (r *rig) download() *download {
	d := &download{end: make(chan struct{}), sum: make(chan string, 1)}
	d.host = r.site(d)
	return d
}

func (d *download) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	sum := sha256.New()
	defer func() { d.sum <- fmt.Sprintf("%x", sum.Sum(nil)) }()
	for {
		if _, err := io.CopyN(io.MultiWriter(w, sum), rand.Reader, 8<<10); err != nil {
			return
		}
		select {
		case <-time.After(10 * time.Millisecond):
		case <-d.end:
			return
		case <-req.Context().Done():
			return
		}
	}
}

// start returns once bytes arrive.
func (d *download) start(s session, flags string) {
	s.t.Helper()
	_, err := s.Start(s.ctx, s.id, bash(fmt.Sprintf("set +e; curl -sS %s -o %s %s 2>%[2]s.end; echo exit $? >>%[2]s.end", flags, d.name, d.url("/"))))
	require.NoError(s.t, err)
	s.await("test -s "+d.name+" && echo flowing", "flowing")
}

func (d *download) outcome(s session) string {
	s.t.Helper()
	return s.await("cat "+d.name+".end", "exit")
}

// requireComplete ends the download, and checks that the session received all that was sent.
func (d *download) requireComplete(s session) {
	s.t.Helper()
	close(d.end)
	require.Equal(s.t, "exit 0", d.outcome(s))
	require.Equal(s.t, <-d.sum, s.sh("sha256sum "+d.name+" | cut -c -64"))
}

func TestTighteningRulesClosesOnlyDeniedConnections(t *testing.T) {
	r := shared(t)
	kept, removed, postOnly, opaque := r.download(), r.download(), r.download(), r.download()
	s := r.create("--allow", kept.name, "--allow", removed.name, "--allow", postOnly.name, "--allow", "tcp://"+opaque.name+":443")
	r.coppice("cp", r.internet.caFile, s.id+":own.pem")
	kept.start(s, "")
	removed.start(s, "--http1.1")
	postOnly.start(s, "--http2")
	opaque.start(s, "--cacert own.pem")

	r.coppice("update", s.id, "--remove-allow", removed.name, "--remove-allow", opaque.name, "--remove-allow", postOnly.name, "--allow", "POST "+postOnly.name)
	for _, d := range []*download{removed, postOnly, opaque} {
		assert.NotContains(t, d.outcome(s), "exit 0", "a truncated download must not look successful")
	}
	kept.requireComplete(s)
}

func TestADownloadSurvivesAFullSnapshotAndAFork(t *testing.T) {
	r := shared(t)
	d := r.download()
	s := r.create("--allow", d.name)
	d.start(s, "")
	r.coppice("snapshot", "--full", s.id)
	s.fork()
	d.requireComplete(s)
}

func (s session) egress() string {
	response, err := s.Sessions.GetSession(s.ctx, &v1.GetSessionRequest{Session: s.id})
	require.NoError(s.t, err)
	return protojson.Format(response.GetSession().GetEgress())
}

// The requests use addresses that were looked up at the start, as a program's cache would.
func TestRulesAndAddressesSurviveLifecycleOperations(t *testing.T) {
	r := exclusive(t)
	h, withdrawn := r.site(greeter), r.site(greeter)
	s := r.create("--allow", "GET "+h.name, "--allow", withdrawn.name, "--policy", r.setPolicy(adminsOnly))
	cached := func(h *host) string {
		return fmt.Sprintf("--resolve %s:443:%s %s", h.name, s.sh("getent hosts "+h.name+" | cut -d ' ' -f 1"), h.url("/"))
	}
	allowed, denied := cached(h), cached(withdrawn)
	before := r.coppice("snapshot", "--full", s.id)
	r.coppice("update", s.id, "--remove-allow", withdrawn.name)
	settings := s.egress()

	after := func(move string, s session) {
		t.Run(move, func(t *testing.T) {
			s := s.in(t)
			s.requireReaches(allowed)
			s.requireDenied("-X PUT "+allowed, "allow "+h.name, "only GET")
			s.requireDenied(allowed+"admin", "admins-only", "is closed")
			s.requireDenied(denied, "default", withdrawn.name)
			assert.Equal(t, settings, s.egress())
		})
	}
	after("fork", s.fork())
	r.coppice("suspend", s.id)
	r.coppice("restore", s.id)
	after("restore", s)
	r.coppice("rollback", s.id, before)
	after("rollback", s)
	for _, part := range []string{"gateway", "node"} {
		r.restart(part)
		after("a new "+part, s)
	}
}

func TestPromise10WithoutTheGatewayNothingLeaves(t *testing.T) {
	r := exclusive(t)
	w := r.recordingSite()
	s := r.create("--allow", w.name)
	address := s.sh("getent hosts " + w.name + " | cut -d ' ' -f 1")
	cached := fmt.Sprintf("--resolve %s:443:%s %s", w.name, address, w.url("/"))

	for _, outage := range []struct {
		frozen string
		killed bool
	}{{"gateway", false}, {"supervisor", true}} {
		w.curl(s, cached)
		func() {
			require.NoError(t, r.Signal(r.ctx, outage.frozen, syscall.SIGSTOP))
			defer func() { assert.NoError(t, r.Signal(r.ctx, outage.frozen, syscall.SIGCONT)) }()
			if outage.killed {
				require.NoError(t, r.Signal(r.ctx, "gateway", syscall.SIGKILL))
				r.eventually(func(c *assert.CollectT) { assert.False(c, r.Runs("gateway")) })
			}
			for _, script := range []string{"curl -sS --max-time 1 " + cached, "timeout 1 getent hosts " + w.name} {
				output, code := s.try(script)
				assert.NotZero(t, code, "%s\n%s", script, output)
			}
			assert.Empty(t, w.take())
		}()
	}
	w.curl(s, cached)
}
