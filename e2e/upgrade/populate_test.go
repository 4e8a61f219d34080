//go:build upgrade

package upgrade

import (
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// tokenServer makes up a token that exists only in its memory, and tells it to each caller.
const tokenServer = `
import os, socket
token, server = os.urandom(16).hex().encode(), socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as caller:
        caller.sendall(token)
`

const (
	readToken  = "cat </dev/tcp/127.0.0.1/7000"
	awaitToken = "until " + readToken + "; do sleep 0.1; done 2>/dev/null"
	lookUpSite = "getent hosts " + siteName + " | cut -d ' ' -f 1"
	// readFiles describes the files that populate writes.
	readFiles = "cat version; sha256sum random"

	policy = `package upgrade

command_decision := {"verdict": "deny", "reason": "no reboots"} if {
	input.args[0] == "reboot"
} else := {"verdict": "allow"}
`
	// randomBytes is how much incompressible data the session "suspended" has.
	randomBytes = 32 << 20
	// deadlineAfter leaves time to stop the old release before a deadline comes.
	deadlineAfter = 45 * time.Second
)

// written is what the old release stored, as it described it.
type written struct {
	// These are by the session's name.
	sessions      map[string]*v1.Session
	tokens, files map[string]string
	events        map[string][]*v1.Event

	// namedSnapshots are those of the session "running". oldFiles is what the first holds.
	namedSnapshots []*v1.Snapshot
	oldFiles       string
	templates      map[string]*v1.Template
	// expiringTemplate is the id under which nodes and the bucket keep the template "expiring".
	expiringTemplate string
	auditHead        string
	// addresses are what each session that may reach the site was told when it looked the name up.
	addresses map[string]string
}

// populate has the old release store these:
//   - the sessions "running", "paused", "suspended" and "fork", each with a token server;
//   - the templates "warm", with memory, and "cold", without;
//   - a session and a template "expiring", whose deadlines come after the upgrade;
//   - a secret and a policy, which the session "running" and its fork use. "suspended" has the secret too.
func (r *rig) populate() *written {
	w := &written{
		sessions: map[string]*v1.Session{}, tokens: map[string]string{}, files: map[string]string{},
		events: map[string][]*v1.Event{}, templates: map[string]*v1.Template{},
	}
	r.coppiceWithInput(secretValue, "secret", "set", "TOKEN", "--host", siteName)
	r.setPolicy()

	r.createWithServer(w, "running", 1<<20, "--secret", "TOKEN", "--policy", "mine", "--disk-every", "2s", "--delete-at", "in 48h")
	r.createWithServer(w, "paused", 1<<20, "--label", "team=web", "--env", "A=b")
	r.createWithServer(w, "suspended", randomBytes, "--secret", "TOKEN")
	w.addresses = map[string]string{"running": r.sh("running", lookUpSite), "suspended": r.sh("suspended", lookUpSite)}

	r.coppice("snapshot", "--full", "--wait-stored", "--name", "first", "running")
	w.oldFiles = w.files["running"]
	w.files["running"] = r.sh("running", "echo second >version; "+readFiles)
	r.coppice("snapshot", "--wait-stored", "--name", "second", "running")
	w.namedSnapshots = r.snapshots("running", v1.SnapshotCause_SNAPSHOT_CAUSE_REQUEST)
	require.Len(r.t, w.namedSnapshots, 2)
	fork := r.coppice("fork", "running")
	w.tokens[fork], w.files[fork] = w.tokens["running"], w.files["running"]

	r.coppice("template", "build", "warm", "--session", "paused")
	r.coppice("template", "tag", "warm", "warm:v1")
	r.coppice("template", "build", "cold", "--session", "paused", "--cold", "--env", "FROM=template", "--start", "echo started >/tmp/start", "--ready", "test -e /tmp/start")
	w.templates["warm"], w.templates["cold"] = r.template("warm"), r.template("cold")
	require.True(r.t, w.templates["warm"].GetWarm())
	require.False(r.t, w.templates["cold"].GetWarm())

	r.coppice("pause", "paused")
	r.coppice("suspend", "suspended")
	r.addWhatExpires(w)

	for name := range w.tokens {
		w.sessions[name], w.events[name] = r.session(name), r.events(name)
		require.NotEmpty(r.t, w.events[name])
	}
	verified, err := r.Audit.VerifyAuditLog(r.ctx, &v1.VerifyAuditLogRequest{})
	require.NoError(r.t, err)
	require.NotZero(r.t, verified.GetRecords())
	w.auditHead = verified.GetHead()
	return w
}

func (r *rig) setPolicy() { r.coppiceWithInput(policy, "policy", "set", "mine", "-") }

func (r *rig) createWithServer(w *written, name string, randomBytes int, flags ...string) {
	r.coppice(append([]string{"create", "--name", name}, flags...)...)
	r.coppice("exec", "-d", name, "--", "python3", "-S", "-c", tokenServer)
	w.tokens[name] = r.sh(name, awaitToken)
	require.Len(r.t, w.tokens[name], 32)
	w.files[name] = r.sh(name, fmt.Sprintf("echo first >version; head -c %d /dev/urandom >random; %s", randomBytes, readFiles))
}

func (r *rig) addWhatExpires(w *written) {
	deadline := time.Now().Add(stack.Scaled(deadlineAfter))
	r.coppice("create", "--name", "expiring", "--template", "warm", "--delete-at", deadline.Format(time.RFC3339))
	r.coppice("suspend", "expiring")

	before := r.inBucket(storedImages)
	_, err := r.Templates.CreateTemplate(r.ctx, &v1.CreateTemplateRequest{
		Session: "running", Snapshot: "second", Spec: &v1.TemplateSpec{Name: "expiring", Cold: true, DeleteTime: timestamppb.New(deadline)},
	})
	require.NoError(r.t, err)
	added := slices.DeleteFunc(r.inBucket(storedImages), func(path string) bool { return slices.Contains(before, path) })
	require.Len(r.t, added, 1)
	w.expiringTemplate = filepath.Base(added[0])
}
