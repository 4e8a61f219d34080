package testbed

import (
	"crypto/rand"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Vault starts a HashiCorp Vault with KV v2 at secret/ and Transit at transit/,
// and returns settings for the vault plugin "hashicorp". Their "token" is the
// root token of the server at their "address".
func Vault(t testing.TB) map[string]any {
	t.Helper()
	token := rand.Text()
	command := func(address string) *exec.Cmd {
		return exec.Command(installedTool(t, "vault"), "server", "-dev", "-dev-no-store-token", "-dev-root-token-id="+token, "-dev-listen-address="+address)
	}
	url := serveOnLoopback(t, command, func(url string) bool {
		// The development server mounts KV last, and then has to upgrade it.
		return requestSucceeds(http.MethodGet, url+"/v1/secret/config", token, "")
	})
	require.True(t, requestSucceeds(http.MethodPost, url+"/v1/sys/mounts/transit", token, `{"type": "transit"}`), "mount Transit")
	return map[string]any{"address": url, "token": token}
}

// Moto starts moto, a mock of AWS, and returns settings for the vault plugin "aws". They stop the
// SDK from using real endpoints, the instance metadata service or the user's AWS files.
func Moto(t testing.TB) map[string]any {
	t.Helper()
	command := func(address string) *exec.Cmd {
		host, port, _ := net.SplitHostPort(address)
		return exec.Command(installedTool(t, "python/moto/bin/python"), "-m", "moto.server", "--host", host, "--port", port)
	}
	url := serveOnLoopback(t, command, func(url string) bool {
		return requestSucceeds(http.MethodGet, url+"/moto-api/data.json", "", "")
	})
	return map[string]any{
		"endpoint":          url,
		"region":            "us-east-1",
		"access_key_id":     "testing",
		"secret_access_key": "testing",
		"env": map[string]string{
			"AWS_EC2_METADATA_DISABLED":   "true",
			"AWS_CONFIG_FILE":             os.DevNull,
			"AWS_SHARED_CREDENTIALS_FILE": os.DevNull,
		},
	}
}

func installedTool(t testing.TB, name string) string {
	t.Helper()
	_, source, _, _ := runtime.Caller(0)
	path := filepath.Join(filepath.Dir(source), "..", "..", ".tools", name)
	require.FileExists(t, path, "run `make test-deps` first")
	return path
}

// serveOnLoopback runs an HTTP server until the test ends, and returns its URL.
func serveOnLoopback(t testing.TB, command func(address string) *exec.Cmd, ready func(url string) bool) string {
	t.Helper()
	dir := Dir(t)
	log, err := os.Create(filepath.Join(dir, "log"))
	require.NoError(t, err)
	defer log.Close()

	// A port that was free may be taken before the server binds it.
	for range 3 {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		require.NoError(t, listener.Close())
		url := "http://" + listener.Addr().String()

		server := command(listener.Addr().String())
		server.Env = append(server.Env, "PATH="+os.Getenv("PATH"), "HOME="+dir, "TMPDIR="+dir, "CHECKPOINT_DISABLE=1", "AWS_EC2_METADATA_DISABLED=true")
		server.Dir, server.Stdout, server.Stderr = dir, log, log
		require.NoError(t, server.Start())
		exited := make(chan struct{})
		go func() {
			_ = server.Wait()
			close(exited)
		}()
		t.Cleanup(func() {
			_ = server.Process.Kill()
			<-exited
		})

	waiting:
		for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); {
			select {
			case <-exited:
				break waiting
			case <-time.After(50 * time.Millisecond):
				if ready(url) {
					return url
				}
			}
		}
	}
	output, _ := os.ReadFile(log.Name())
	require.FailNow(t, "the server did not start", "%s", output)
	return ""
}

func requestSucceeds(method, url, vaultToken, body string) bool {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return false
	}
	request.Header.Set("X-Vault-Token", vaultToken)
	response, err := (&http.Client{Timeout: time.Minute}).Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode < http.StatusMultipleChoices
}
