package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/client"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// checkIsolatedFromNeighbour has abuse exhaust a resource in one session. A neighbouring session must not
// be affected, and the first must still answer, suspend and delete.
func checkIsolatedFromNeighbour(r *rig, size *v1.Size, abuse func(session)) {
	neighbour, greedy := r.create(), r.createWith(&v1.CreateSessionRequest{Size: size})
	token := neighbour.mark()
	abuse(greedy)

	neighbour.requireMark(token)
	neighbour.sh("head -c 16M /dev/zero >room && sync room")
	reach := func() {
		greedy.must(r.Files.StatFile(r.ctx, &v1.StatFileRequest{Session: greedy.id, Location: &v1.Location{Path: "/etc/passwd"}}))
	}
	reach()
	greedy.suspend()
	reach()
	greedy.remove()
	neighbour.requireMark(token)
	r.requireBoundedMemory()
}

// requireBoundedMemory checks the peak memory of the services that read from guests.
func (r *rig) requireBoundedMemory() {
	r.t.Helper()
	for _, part := range []string{"node", "isolation", "scheduler", "edge"} {
		peak := r.peakMemory(part)
		r.t.Logf("the %s has held %d MiB", part, peak/units.MiB)
		assert.Less(r.t, peak, 256*units.MiB, part)
	}
}

func TestPromise11AMemoryHogIsEnded(t *testing.T) {
	checkIsolatedFromNeighbour(shared(t), &v1.Size{MemoryBytes: 256 * units.MiB}, func(s session) {
		token := s.mark()
		output, exit := s.exec(&v1.Command{Args: []string{"python3", "-c", `held = [b"x" * (1 << 20) for _ in range(2048)]`}})
		assert.Equal(t, v1.ExitReason_EXIT_REASON_OUT_OF_MEMORY, exit.GetReason(), output)
		s.requireMark(token)
	})
}

func TestPromise11AFullProcessTable(t *testing.T) {
	// Every process forks until that fails. The depth bounds it, should the limit not.
	const bomb = `
		for (1 .. 8) { defined(fork) or do { open my $mark, ">", "full"; last } }
		sleep;`
	checkIsolatedFromNeighbour(shared(t), nil, func(s session) {
		fill := func() string {
			s.sh("rm -f full")
			process := s.start(&v1.Command{Args: []string{"perl", "-e", bomb}})
			s.eventually(func(c *assert.CollectT) {
				assert.NoError(c, errorOf(s.Files.StatFile(s.ctx, &v1.StatFileRequest{Session: s.id, Location: &v1.Location{Path: "full"}})))
			})
			return process
		}
		process := fill()
		s.must(s.Processes.SignalProcess(s.ctx, &v1.SignalProcessRequest{Session: s.id, ProcessId: process}))
		s.must(s.Attach(s.ctx, s.id, process, nil, client.Streams{}))
		s.awaitScript("! pgrep -x perl")
		fill()
	})
}

func TestPromise11AFullGuestDisk(t *testing.T) {
	checkIsolatedFromNeighbour(shared(t), &v1.Size{DiskBytes: units.GiB}, func(s session) {
		output, exit := s.exec(&v1.Command{User: "root", Args: []string{"dd", "if=/dev/zero", "of=/ballast", "bs=4M", "count=512"}})
		require.NotZero(t, exit.GetCode())
		assert.Contains(t, output, "No space left")
		err := s.Upload(s.ctx, s.id, "more", strings.NewReader(strings.Repeat("x", 32*units.MiB)), client.TransferOptions{})
		refused(t, err, codes.ResourceExhausted, "space.*remove")
		s.sh("test ! -e more")
	})
}

func TestPromise11RootInTheGuestCannotEndItsDaemon(t *testing.T) {
	s := shared(t).create()
	s.exec(&v1.Command{User: "root", Args: []string{"bash", "-c", "for signal in KILL STOP TERM HUP INT; do kill -$signal 1; done"}})
	assert.Equal(t, "alive", s.sh("echo alive"))
	assert.EqualValues(t, 1, s.get().GetEpoch())
}

func TestSessionsCannotSeeEachOther(t *testing.T) {
	r := shared(t)
	r.create().mark()
	r.create().sh(fmt.Sprintf("! (: </dev/tcp/127.0.0.1/7000) && ! pgrep python3 && test ! -e mark -a ! -e %q", r.DataDir))
}

func TestTheLimitsOfARequestToAGuest(t *testing.T) {
	s := shared(t).create()
	stat := func(size int) error {
		return errorOf(s.Files.StatFile(s.ctx, &v1.StatFileRequest{Session: s.id, Location: &v1.Location{Path: strings.Repeat("/abc", 2000)[:size-1] + "z"}}))
	}
	refused(t, stat(4095), codes.NotFound, "no such file")
	refused(t, stat(4096), codes.InvalidArgument, "too long")
	refused(t, stat(4097), codes.InvalidArgument, "path.*4096")

	count := func(kibibytes int) *v1.Command {
		return &v1.Command{Args: append([]string{"sh", "-c", "echo $#", "sh"}, slices.Repeat([]string{strings.Repeat("x", units.KiB)}, kibibytes)...)}
	}
	output, _ := s.exec(count(1024))
	assert.Equal(t, "1024", output)
	refused(t, errorOf(s.Start(s.ctx, s.id, count(1024+128))), codes.InvalidArgument, "more than 1 MiB")
	refused(t, errorOf(s.Start(s.ctx, s.id, count(4080))), codes.InvalidArgument, "more than 1 MiB")
	refused(t, errorOf(s.Start(s.ctx, s.id, count(4096))), codes.ResourceExhausted, "larger than max")
}
