package cli

import (
	"bytes"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/input"
	"github.com/coppice/coppice/internal/textfile/textfiletest"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// setSecret returns what `secret set T` sent. The fake does not implement the call.
func setSecret(f *fake, flags, stdin string) *coppicev1.SetSecretRequest {
	cmd := f.command("secret set T " + flags)
	cmd.Stdin = strings.NewReader(stdin)
	output, _ := cmd.CombinedOutput()
	require.Contains(f.t, string(output), "not implemented")
	return await[*coppicev1.SetSecretRequest](f)
}

func TestSecretFlags(t *testing.T) {
	f := newFake(t)
	for flags, want := range map[string]string{
		"--host a.test": `bindings {host: "a.test" header: "Authorization"} bindings {host: "a.test" basic_auth: true}`,
		"--host a.test:8443 --host *.b.test --query key --method GET,HEAD --path /v1/*": `
			bindings {host: "a.test" port: 8443 query_parameter: "key" methods: ["GET", "HEAD"] paths: "/v1/*"}
			bindings {host: "*.b.test" query_parameter: "key" methods: ["GET", "HEAD"] paths: "/v1/*"}`,
		"--host a.test --form-field code --totp --scope user:ann --rate 5/d --expires 2100-01-01T00:00:00Z": `
			bindings {host: "a.test" form_field: "code"} kind: SECRET_KIND_TOTP scope {user: "ann"}
			rate_limit {uses: 5 period {seconds: 86400}} expire_time {seconds: 4102444800}`,
	} {
		secret := &coppicev1.Secret{}
		require.NoError(t, prototext.Unmarshal([]byte(`name: "T" `+want), secret))
		request := setSecret(f, flags, "\ufeffthe value\r\n\r\n")
		assert.True(t, proto.Equal(secret, request.GetSecret()), "%s: %v", flags, request.GetSecret())
		assert.Equal(t, "the value", string(request.GetValue()))
	}
	secret := setSecret(f, "--preset github --expires 30d", "the value").GetSecret()
	assert.NotEmpty(t, secret.GetBindings())
	assert.WithinDuration(t, time.Now().Add(30*24*time.Hour), secret.GetExpireTime().AsTime(), time.Hour)
}

func TestBadSecretUsageSendsNothing(t *testing.T) {
	f := newFake(t)
	for line, want := range map[string]string{
		"secret set T":                             "--host or --preset",
		"secret set T hunter2 --host a.test":       "standard input",
		"secret set T=hunter2 --host a.test":       "standard input",
		"secret set T --host https://a.test/":      "is not a host",
		"secret set T --preset github --basic":     "its own positions",
		"secret set T --host a.test --scope team":  "project:NAME",
		"secret set T --host a.test --rate 100":    "100/1m",
		"secret set T --host a.test --expires -1h": "90m or 30d",
		"secret connect T --host a.test":           "auth-url",
		"create --allow tcp://a.test":              "name the port",
		"secret set my-token --host a.test":        "such as MY_TOKEN",
		"audit --verdict maybe":                    "allow, deny",
	} {
		got := f.run(line)
		assert.Equal(t, 1, got.code, line)
		assert.Contains(t, got.stderr, want, line)
		assert.NotContains(t, got.stderr, "hunter2", line)
	}
	assert.Empty(t, f.requests)
}

func TestASecretSavedOnWindowsIsRead(t *testing.T) {
	f, longest := newFake(t), "\u00e9\n"+strings.Repeat("x", input.MaxSecret-3)
	for how, saved := range textfiletest.OnWindows(longest + "\n") {
		assert.Equal(t, longest, string(setSecret(f, "--host a.test --query key", string(saved)).GetValue()), how)
	}
	for how, saved := range textfiletest.OnWindows(longest + "x") {
		cmd := f.command("secret set T --host a.test --query key")
		cmd.Stdin = bytes.NewReader(saved)
		output, _ := cmd.CombinedOutput()
		assert.Contains(t, string(output), "has at most", how)
	}
}

func TestATypedSecretIsNotEchoed(t *testing.T) {
	f := newFake(t)
	for _, typed := range []string{"hunter2-hunter2\n", "hunter2\x03"} {
		cmd := f.command("secret set T --host a.test")
		terminal, err := pty.Start(cmd)
		require.NoError(t, err)
		defer terminal.Close()
		echoes := func() bool {
			state, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
			return err == nil && state.Lflag&unix.ECHO != 0
		}
		require.Eventually(t, func() bool { return !echoes() }, time.Minute, 5*time.Millisecond)
		_, err = terminal.WriteString(typed)
		require.NoError(t, err)
		shown, _ := io.ReadAll(terminal) // it ends with an error when the command does
		wait(cmd)
		assert.Contains(t, string(shown), "Value of T")
		assert.NotContains(t, string(shown), "hunter2")
		assert.True(t, echoes())
	}
	assert.Equal(t, "hunter2-hunter2", string(await[*coppicev1.SetSecretRequest](f).GetValue()))
	assert.Empty(t, f.requests)
}
