//go:build long

package vault

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/site"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
)

func (r *rig) vaultSecrets() string {
	return filepath.Join(r.DataDir, "state", "credentials", "vault-local", "secrets")
}

// restrictVault sets what the local vault's plugin may do with its secrets.
func (r *rig) restrictVault(mode fs.FileMode) { require.NoError(r.t, os.Chmod(r.vaultSecrets(), mode)) }

func (r *rig) eventually(check func() error) {
	r.t.Helper()
	require.NoError(r.t, stack.Eventually(r.ctx, time.Minute, check))
}

func (r *rig) awaitIssued(p *testbed.OAuthProvider, count int) {
	r.t.Helper()
	r.eventually(func() error {
		if p.Issued() < count {
			return fmt.Errorf("only %d of %d tokens were issued:\n%s", p.Issued(), count, r.coppice("secret", "ls"))
		}
		return nil
	})
}

func TestARotatedTokenOutlivesAKill(t *testing.T) {
	provider := testbed.OAuth(t)
	r := start(t, provider)
	r.connect("SIGNED_IN", provider)
	r.restrictVault(0o500)
	r.awaitIssued(provider, provider.Issued()+1)
	// No further token is spent, so the kill cannot fall between a request and its answer.
	provider.Unavailable.Store(true)
	r.eventually(func() error {
		if !strings.Contains(r.Logs(100), "OAuth tokens wait") {
			return errors.New("the vault has refused no token")
		}
		return nil
	})
	time.Sleep(stack.Scaled(time.Second))
	require.NoError(t, r.Signal(r.ctx, "credentials", syscall.SIGKILL))
	r.restrictVault(0o700)
	provider.Unavailable.Store(false)
	r.awaitIssued(provider, provider.Issued()+2)
}

func TestARevocationCutsStreamsAfterARestartWithoutTheVault(t *testing.T) {
	opened := make(chan context.Context, 1)
	events, err := site.Serve("events.test", t.TempDir(), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "open")
		w.(http.Flusher).Flush()
		opened <- r.Context()
		<-r.Context().Done()
	}))
	require.NoError(t, err)
	t.Cleanup(func() { _ = events.Close() })
	r := start(t, testbed.OAuth(t), events)
	for _, name := range []string{"REVOKED", "KEPT"} {
		r.feed(token+name, "secret", "set", name, "--host", "events.test")
	}
	r.coppice("create", "--name", "box", "--secret", "REVOKED", "--secret", "KEPT")
	streams := map[string]context.Context{}
	for _, name := range []string{"REVOKED", "KEPT"} {
		r.coppice("exec", "-d", "box", "--", "sh", "-c", `curl -sN -H "Authorization: Bearer $`+name+`" https://events.test/`)
		select {
		case streams[name] = <-opened:
		case <-r.ctx.Done():
			t.Fatal("the stream never began")
		}
	}

	r.restrictVault(0)
	defer r.restrictVault(0o700)
	require.NoError(t, r.Signal(r.ctx, "credentials", syscall.SIGKILL))
	r.coppice("secret", "rm", "REVOKED")
	r.eventually(func() error {
		if streams["REVOKED"].Err() == nil {
			return errors.New("the stream is still open")
		}
		return nil
	})
	require.NoError(t, streams["KEPT"].Err())
}

func TestAnErasureThatIsCutOffIsFinished(t *testing.T) {
	r := start(t, testbed.OAuth(t))
	set := r.Command(r.ctx, "secret", "set", "TOKEN", "--host", "api.test")
	set.Stdin, set.Env = strings.NewReader(token), append(set.Env, "COPPICE_API_KEY="+r.coppice("org", "create", "acme"))
	require.NoError(t, set.Run())
	left := func() []string {
		secrets, _ := filepath.Glob(filepath.Join(r.vaultSecrets(), "..", "*", "*acme*"))
		return secrets
	}
	require.Len(t, left(), 2, "a value and a key")

	r.restrictVault(0o500)
	remove := r.Command(r.ctx, "org", "rm", "acme")
	require.NoError(t, remove.Start())
	r.eventually(func() error {
		if strings.Contains(r.coppice("org", "ls"), "acme") {
			return errors.New("it is not deleted yet")
		}
		return nil
	})
	_, _ = remove.Process.Kill(), remove.Wait()
	for _, service := range []string{"scheduler", "credentials"} {
		require.NoError(t, r.Signal(r.ctx, service, syscall.SIGKILL))
	}
	require.Len(t, left(), 2)
	r.restrictVault(0o700)
	r.eventually(func() error {
		if len(left()) > 0 {
			return fmt.Errorf("the vault still has %s", left())
		}
		return nil
	})
	r.coppice("backup", "create", "--no-encryption", filepath.Join(t.TempDir(), "backup"))
	require.Empty(t, left(), "a backup makes every organisation's key, but not a deleted one's")
}
