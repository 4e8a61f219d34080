package egress

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/sandboxnet"
)

// These addresses exist only in the test's own namespace, which has no route out.
const (
	listed, alsoListed = "192.0.2.1", "192.0.2.5"
	listedNetwork      = "192.0.2.0/29"
	unlisted           = "192.0.2.9"

	maxConnections = 4
	maxBandwidth   = units.MiB
)

// isolatedNamespace creates that namespace, and returns the process that holds it until the test ends.
func isolatedNamespace(t *testing.T) (pid string) {
	holder := exec.Command("unshare", "--net", "sh", "-ec",
		`ip link set lo up; for address; do ip address add "$address" dev lo; done; echo ready; exec cat`, "sh", listed, alsoListed, unlisted)
	hold, holdErr := holder.StdinPipe()
	output, outputErr := holder.StdoutPipe()
	require.NoError(t, errors.Join(holdErr, outputErr, holder.Start()))
	t.Cleanup(func() { _, _ = hold.Close(), holder.Wait() })
	_, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	return strconv.Itoa(holder.Process.Pid)
}

// These tests need addresses to dial and low limits, so they have their own stack.
func TestAddressesAndLimits(t *testing.T) {
	t.Parallel()
	pid := isolatedNamespace(t)
	var web net.Listener
	var datagrams net.PacketConn
	require.NoError(t, sandboxnet.InNamespace("/proc/"+pid+"/ns/net", func() (err error) {
		if web, err = net.Listen("tcp4", ":80"); err == nil {
			datagrams, err = net.ListenPacket("udp4", listed+":443")
		}
		return err
	}))
	defer datagrams.Close()
	mux := http.NewServeMux()
	mux.Handle("/", greeter)
	mux.HandleFunc("/large", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, maxBandwidth)) })
	server := &http.Server{Handler: mux}
	go func() { _ = server.Serve(web) }()
	defer server.Close()

	ownStack, err := stack.Start(stack.Options{Wrapper: []string{"nsenter", "--target", pid, "--net"}, Settings: map[string]any{
		"node.pool_size": 0, "gateway.resolver": "127.0.0.1:53", "gateway.allow_networks": []string{listedNetwork},
		"gateway.max_connections": maxConnections, "gateway.max_bandwidth": maxBandwidth,
	}})
	require.NoError(t, err)
	defer func() { assert.NoError(t, ownStack.Close()) }()
	ctx, cancel := context.WithTimeout(t.Context(), stack.Scaled(testTimeout))
	defer cancel()
	// The API listens inside the namespace too, so the tests reach it only through the CLI.
	coppice := func(t *testing.T, args ...string) string {
		t.Helper()
		output, err := ownStack.Coppice(ctx, args...)
		require.NoError(t, err)
		return output
	}
	id := coppice(t, "create", "--allow", "192.0.2.0/30", "--allow", unlisted, "--allow", "tcp://"+listed+":443")
	neighbour := coppice(t, "create", "--allow", listed)
	sh := func(t *testing.T, script string) string {
		t.Helper()
		return coppice(t, "exec", "--user", "root", id, "--", "bash", "-ec", script)
	}

	t.Run("ACIDRAllowsItsAddresses", func(t *testing.T) {
		assert.Equal(t, greeting+" 200", sh(t, request(listed)))
		assert.Regexp(t, `(?s)rule: default.* 403$`, sh(t, request(alsoListed)))
	})
	t.Run("TheHostsOwnAddressIsGuarded", func(t *testing.T) {
		assert.Regexp(t, `(?s)rule: address-guard.* 403$`, sh(t, request(unlisted)))
	})

	t.Run("UDPAndICMPGoNowhere", func(t *testing.T) {
		// The guest's own loopback shows that the probe can succeed.
		assert.Equal(t, "127.0.0.1 answers\n"+listed+" is silent", sh(t, fmt.Sprintf(`
			echo datagram >/dev/udp/%[1]s/443
			sysctl -qw net.ipv4.ping_group_range='0 0' 2>/dev/null || true
			python3 -c '
import select, socket
for host, patience in ("127.0.0.1", 60), (%[1]q, 1):
    ping = socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)
    ping.sendto(b"\x08" + bytes(7), (host, 0))
    print(host, "answers" if select.select([ping], [], [], patience)[0] else "is silent")'`, listed)))
		require.NoError(t, datagrams.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
		_, _, err := datagrams.ReadFrom(make([]byte, 64))
		assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
	})

	t.Run("BandwidthIsSharedByConnections", func(t *testing.T) {
		began := time.Now()
		assert.Equal(t, strconv.Itoa(2*maxBandwidth), sh(t, fmt.Sprintf("{ curl -sS %s/large & curl -sS %[1]s/large; wait; } | wc -c", listed)))
		// A busy machine can only make it slower.
		assert.Greater(t, time.Since(began), 1800*time.Millisecond)
	})

	t.Run("ConnectionsAreLimitedBySession", func(t *testing.T) {
		holder := coppice(t, "exec", "-d", id, "--", "python3", "-c", fmt.Sprintf(`
import http.client, signal
held = [http.client.HTTPConnection(%q) for _ in range(%d)]
with open("/tmp/statuses", "w") as statuses:
    for connection in held:
        connection.request("GET", "/")
        print(connection.getresponse().status, file=statuses)
open("/tmp/held", "w").close()
signal.pause()`, listed, maxConnections))
		assert.Equal(t, strings.Repeat("200\n", maxConnections), sh(t, "until test -e /tmp/held; do sleep 0.1; done; cat /tmp/statuses")+"\n")
		assert.Regexp(t, `(?s)rule: connection-limit.* 429$`, sh(t, request(listed)))
		assert.Equal(t, greeting, coppice(t, "exec", neighbour, "--", "curl", "-sS", listed))
		coppice(t, "kill", id, holder)
		assert.Equal(t, greeting, sh(t, "until curl -sf "+listed+"; do sleep 0.1; done"))
	})
}
