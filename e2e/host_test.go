package e2e

import (
	"bufio"
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/testbed"
)

// namespace makes a namespace of a kind that unshare knows, runs a script in it,
// and returns the command that enters it. It lasts as long as the test.
func namespace(t *testing.T, kind, script string, args ...string) []string {
	holder := exec.Command("unshare", append([]string{"--" + kind, "sh", "-ec", script + "; echo ready; exec cat", "sh"}, args...)...)
	hold, err := holder.StdinPipe()
	require.NoError(t, err)
	output, err := holder.StdoutPipe()
	require.NoError(t, err)
	holder.Stderr = t.Output()
	require.NoError(t, holder.Start())
	t.Cleanup(func() {
		_ = hold.Close()
		_ = holder.Wait()
	})
	_, err = bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	return []string{"nsenter", "--target", strconv.Itoa(holder.Process.Pid), "--" + kind}
}

// The stack's host is a network namespace with one address and no route out.
func TestOffLoopback(t *testing.T) {
	t.Parallel()
	const address = "192.0.2.1"
	enter := namespace(t, "net", `ip link set lo up; ip address add "$1" dev lo`, address)
	r := private(t, stack.Options{Wrapper: enter, Flags: []string{"--listen", "0.0.0.0:0"}, Settings: map[string]any{"node.pool_size": 0}})
	access, err := client.StackConfig(r.DataDir)
	require.NoError(t, err)
	_, port, err := net.SplitHostPort(access.Addr)
	require.NoError(t, err)

	r.run("TheAPIIsServedOverTLS", func(t *testing.T, r *rig) {
		list := func(host, caFile string) (int, string) {
			cmd := r.Command(r.ctx, "ls")
			cmd.Env = append(cmd.Env, "COPPICE_ADDR="+net.JoinHostPort(host, port), "COPPICE_API_KEY="+access.APIKey, "COPPICE_CA_FILE="+caFile)
			code, _, stderr := outcome(t, cmd)
			return code, stderr
		}
		code, stderr := list(address, filepath.Join(r.DataDir, "ca.pem"))
		assert.Zero(t, code, stderr)
		code, stderr = list(address, "")
		assert.Equal(t, 1, code)
		assert.Contains(t, stderr, "certificate")
		// To loopback, and with nothing to trust, the client speaks plain text.
		code, _ = list("127.0.0.1", "")
		assert.Equal(t, 1, code)
	})

	r.run("NothingLeavesASandbox", func(t *testing.T, r *rig) {
		dial := func(host string) []string {
			return []string{"bash", "-c", fmt.Sprintf("timeout 2 bash -c ': </dev/tcp/%s/%s' && echo reached || echo blocked", host, port)}
		}
		for _, host := range []string{address, "127.0.0.1"} {
			assert.Equal(t, "reached\n", testbed.Run(t, enter[0], slices.Concat(enter[1:], dial(host))...))
		}
		assert.Equal(t, "blocked", r.cli(append([]string{"run", "--user", "root", "--"}, dial("127.0.0.1")...)...))
		// Every other address leads to the gateway, which guards the host's even if it is allowed.
		api := net.JoinHostPort(address, port)
		assert.Contains(t, r.cli("run", "--user", "root", "--", "curl", "-sS", "https://"+api), "(rule: default)")
		assert.Contains(t, r.cli("run", "--allow", api, "--", "curl", "-sS", "https://"+api), "(rule: address-guard)")
	})
}
