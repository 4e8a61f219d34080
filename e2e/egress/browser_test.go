//go:build long

package egress

import (
	"context"
	"crypto/rand"
	_ "embed"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/gobwas/ws"
	"github.com/gobwas/ws/wsutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

var buildBrowser = sync.OnceValues(func() (string, error) {
	return sharedEnvironment.Coppice(context.Background(), "template", "build", "browser")
})

// withBrowser is shared, and also builds the template with Chromium and Node.js, which takes minutes.
func withBrowser(t *testing.T) *rig {
	require.NoError(t, startEnvironment())
	_, err := buildBrowser()
	require.NoError(t, err)
	return shared(t)
}

func TestUnmodifiedNodeWorks(t *testing.T) {
	r := withBrowser(t)
	site, registry := r.site(greeter), r.registry()
	s := r.create("--template", "browser", "--allow", site.name, "--allow", registry.name)
	assert.Equal(t, greeting, s.sh(fmt.Sprintf(`node -e 'https.get(%q, (answer) => answer.pipe(process.stdout))'`, site.url("/"))))
	s.sh("npm install --no-audit --no-update-notifier --registry " + registry.url("/npm/") + " greeter")
	assert.Equal(t, "hello from npm", s.sh(`node -e 'require("greeter")'`))
}

//go:embed testdata/browser.js
var browserScript string

// devTools is a script that sends a command to the browser's page.
func devTools(method string, params map[string]any) string {
	command, _ := json.Marshal(map[string]any{"method": method, "params": params})
	return fmt.Sprintf("curl -sS --max-time 120 127.0.0.1:9000 --data-binary @- <<'END'\n%s\nEND", command)
}

func TestGRPCAndWebSocketStreamBothWays(t *testing.T) {
	r := withBrowser(t)
	rpc := r.site(grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		var word wrapperspb.StringValue
		for stream.RecvMsg(&word) == nil {
			if err := stream.SendMsg(wrapperspb.String(strings.ToUpper(word.GetValue()))); err != nil {
				return err
			}
		}
		return status.Error(codes.OutOfRange, "done")
	})))
	socket := r.site(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		conn, _, _, err := ws.UpgradeHTTP(req, w)
		if err != nil {
			return
		}
		defer conn.Close()
		for err == nil {
			var word []byte
			if word, err = wsutil.ReadClientText(conn); err == nil {
				err = wsutil.WriteServerText(conn, []byte(strings.ToUpper(string(word))))
			}
		}
	}))
	s := r.create("--template", "browser", "--allow", rpc.name, "--allow", socket.name)

	s.write("grpc.js", `
		const words = ["one", "two", "six"], connection = require("http2").connect(process.argv[2]);
		const call = connection.request({ ":method": "POST", ":path": "/test.Shout/Chat", "content-type": "application/grpc", te: "trailers" });
		const head = Buffer.from([0, 0, 0, 0, 5, 10, 3]); // The header of a message whose field 1 has three bytes.
		const speak = () => words.length ? call.write(Buffer.concat([head, Buffer.from(words.shift())])) : call.end();
		call.on("readable", () => { for (let m; m = call.read(head.length + 3); speak()) console.log(m.toString("utf8", head.length)); });
		call.on("trailers", (trailers) => { console.log(trailers["grpc-status"], trailers["grpc-message"]); connection.close(); });
		speak();`)
	assert.Equal(t, "ONE\nTWO\nSIX\n11 done", s.sh("node grpc.js "+rpc.url("")))

	s.write("websocket.js", `
		const words = ["one", "two"], socket = new (require("undici").WebSocket)(process.argv[2]);
		socket.onopen = () => socket.send(words.shift());
		socket.onmessage = ({ data }) => { console.log(data); words.length ? socket.onopen() : process.exit(); };`)
	for _, scheme := range []string{"wss://", "ws://"} {
		assert.Equal(t, "ONE\nTWO", s.sh("node --no-warnings websocket.js "+scheme+socket.name), scheme)
	}
}

func TestLoginInChromium(t *testing.T) {
	r := withBrowser(t)
	b := r.loginSite()
	s := r.create(append(b.flags(), "--template", "browser")...)
	s.write("browser.js", browserScript)
	r.coppice("exec", "-d", s.id, "--", "sh", "-c", "node browser.js >browser.log 2>&1")
	s.sh("until (: </dev/tcp/127.0.0.1/9000) 2>/dev/null; do pgrep -f '^(sh -c )?node' >/dev/null || { cat browser.log; exit 1; }; sleep 1; done")

	const text = "document.body.innerText"
	require.NotContains(t, s.sh(devTools("Page.navigate", map[string]any{"url": b.login.url("/login")})), "errorText")
	for _, step := range [][2]string{{"Password", b.login.secretName()}, {"Code", b.login.secretName() + "_CODE"}} {
		s.await(inPage(text), step[0])
		s.sh(inPage("document.querySelector('input').focus()"))
		s.sh(devTools("Input.insertText", map[string]any{"text": s.sh("echo $" + step[1])}))
		s.sh(inPage("document.forms[0].requestSubmit()"))
	}
	s.await(inPage(text), welcome)
	assert.Regexp(t, `"name":"sid","value":"coppice_\w{32}".*"httpOnly":true,"secure":true`, s.sh(devTools("Network.getCookies", map[string]any{})))
	assert.Contains(t, s.sh(inPage(`new Promise(done => new WebSocket("/socket").onmessage = message => done(message.data))`)),
		`"sid=`+strings.Repeat("*", len(rand.Text()))+`"`)

	snapshot := r.coppice("snapshot", "--full", s.id)
	assert.Empty(t, r.filesWith(b.secretValues(), append(r.records(), r.Volume("snapshots", s.id))...))
	fork := r.adopt(r.coppice("fork", "--at", snapshot, s.id))
	fork.await(inPage(`fetch("/account").then(response => response.text())`), welcome)
}

func inPage(expression string) string {
	return devTools("Runtime.evaluate", map[string]any{"expression": expression, "awaitPromise": true})
}
