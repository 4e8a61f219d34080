//go:build long

package e2e

import (
	"context"
	"net/http"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestPromise11AContinuousForkBomb(t *testing.T) {
	checkIsolatedFromNeighbour(shared(t), nil, func(s session) {
		s.start(&v1.Command{Args: []string{"perl", "-e", "$end = time + 120; fork while time < $end"}})
		s.eventually(func(c *assert.CollectT) {
			assert.ErrorContains(c, errorOf(s.Start(s.ctx, s.id, bash("true"))), "reached its process limit")
		})
	})
}

// runOutsideDaemon runs a program where the daemon does not look, so that only the host's limits hold.
func runOutsideDaemon(args ...string) *v1.Command {
	return &v1.Command{User: "root", Args: append([]string{"bash", "-ec", `echo $$ >/sys/fs/cgroup/daemon/cgroup.procs; exec "$@"`, "bash"}, args...)}
}

func TestPromise11AHogThatEscapesItsDaemonEndsOnlyItsOwnSandbox(t *testing.T) {
	for name, c := range map[string]struct {
		hog  *v1.Command
		says string
	}{
		"memory":    {runOutsideDaemon("python3", "-c", `held = [b"x" * (1 << 20) for _ in range(2048)]`), "out of memory"},
		"processes": {runOutsideDaemon("perl", "-e", "fork for 1 .. 11; sleep"), "crashed"},
	} {
		t.Run(name, func(t *testing.T) {
			checkIsolatedFromNeighbour(shared(t), &v1.Size{MemoryBytes: 256 * units.MiB}, func(s session) {
				s.snapshot(full)
				s.start(c.hog)
				ctx, cancel := context.WithTimeout(s.ctx, settleTime)
				defer cancel()
				for event, err := range s.WatchEvents(ctx, &v1.WatchEventsRequest{Session: s.id, Follow: true}) {
					require.NoError(t, err)
					if event.GetType() == v1.EventType_EVENT_TYPE_RECOVERED {
						assert.Contains(t, event.GetMessage(), c.says)
						break
					}
				}
			})
		})
	}
}

func TestPromise11FloodsThatNobodyReads(t *testing.T) {
	const server = `
import socket
with socket.create_server(("127.0.0.1", 8000)) as server, server.accept()[0] as caller:
    caller.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    for _ in range(1024):
        caller.sendall(bytes(1 << 20))`
	checkIsolatedFromNeighbour(shared(t), nil, func(s session) {
		const flood = "head -c 1G /dev/zero & head -c 1G /dev/zero >&2"
		for range 8 {
			stream, err := s.Processes.RunProcess(s.ctx, &v1.RunProcessRequest{Session: s.id, Command: bash(flood)})
			require.NoError(t, err)
			s.must(stream.Recv())
		}
		s.start(&v1.Command{Args: []string{"python3", "-S", "-c", server}})
		s.awaitScript("grep -q :1F40 /proc/net/tcp")
		response := s.sendToEdge(http.MethodGet, "/", "", "E2b-Sandbox-Id", s.id, "E2b-Sandbox-Port", "8000")
		t.Cleanup(func() { _ = response.Body.Close() })
		require.Equal(t, http.StatusOK, response.StatusCode)

		// By the time that this flood ends, the others have filled all buffers.
		s.start(bash("head -c 64M /dev/zero; touch done"))
		s.awaitScript("test -e done")
		_, err := s.Run(s.ctx, s.id, bash("head -c 1M /dev/zero"), client.Streams{})
		require.NoError(t, err, "one more stream loses nothing")
	})
}

func TestPromise11ADiskThatIsFullOfEmptyFiles(t *testing.T) {
	checkIsolatedFromNeighbour(shared(t), &v1.Size{DiskBytes: units.GiB}, func(s session) {
		output, _ := s.exec(&v1.Command{Args: []string{"perl", "-e", `mkdir "many"; for (1 .. 1e6) { open(my $file, ">", "many/$_") or die $! }`}})
		assert.Contains(t, output, "No space left")
		_, err := s.Files.MakeDirectory(s.ctx, &v1.MakeDirectoryRequest{Session: s.id, Location: &v1.Location{Path: "more"}})
		refused(t, err, codes.ResourceExhausted, "space.*remove")
		page, err := s.Files.ListDirectory(s.ctx, &v1.ListDirectoryRequest{Session: s.id, Location: &v1.Location{Path: "many"}, PageSize: 1001})
		require.NoError(t, err)
		assert.Len(t, page.GetFiles(), 1000)
	})
}
