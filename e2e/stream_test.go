package e2e

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	mathrand "math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// startEchoServer starts a server on standard input and output. The returned function sends it a
// request, and checks that it has received every request exactly once.
func (s session) startEchoServer() (ask func(question string)) {
	stdin, questions := io.Pipe()
	answers, stdout := io.Pipe()
	s.t.Cleanup(func() { _, _ = questions.Close(), answers.Close() })
	go func() {
		_, err := s.Run(s.ctx, s.id, bash(`while read -r line; do echo "$((++n)) $line"; done`), client.Streams{Stdin: stdin, Stdout: stdout})
		stdout.CloseWithError(err)
		stdin.CloseWithError(err)
	}()
	lines, asked := bufio.NewReader(answers), 0
	ask = func(question string) {
		s.t.Helper()
		asked++
		s.must(fmt.Fprintln(questions, question))
		answer, err := lines.ReadString('\n')
		require.NoError(s.t, err, question)
		require.Equal(s.t, fmt.Sprintln(asked, question), answer)
	}
	ask("are you there")
	return ask
}

func TestPromise7AServerKeepsAnsweringAcrossSleeps(t *testing.T) {
	s := shared(t).create()
	ask := s.startEchoServer()
	for range 2 {
		s.snapshot(full)
		ask("after a snapshot")
		s.pause()
		ask("after a pause")
		s.suspend()
		ask("after a suspend")
		s.fork(1)
		ask("after a fork")
	}
}

func numbers(count int) []byte {
	var text []byte
	for i := 1; i <= count; i++ {
		text = fmt.Appendln(text, i)
	}
	return text
}

// streamThrough reads a long output, and does one interruption after each 2 MiB of it.
func (s session) streamThrough(interruptions ...func()) {
	count := 400_000 * (len(interruptions) + 3)
	var got bytes.Buffer
	done := 0
	result, err := s.Run(s.ctx, s.id, bash(fmt.Sprint("seq ", count)), client.Streams{Stdout: writerFunc(func(p []byte) (int, error) {
		if done < len(interruptions) && got.Len() > (done+1)*2*units.MiB {
			interruptions[done]()
			done++
		}
		return got.Write(p)
	})})
	require.NoError(s.t, err)
	assert.Zero(s.t, result.Exit.GetCode())
	assert.Len(s.t, interruptions, done)
	assert.True(s.t, bytes.Equal(numbers(count), got.Bytes()), "the output differs")
}

func TestPromise7OutputIsExactAcrossSleeps(t *testing.T) {
	s := shared(t).create()
	s.streamThrough(func() { s.snapshot(full) }, func() { s.pause(); s.resume() }, func() { s.suspend(); s.restore() })
}

func TestPromise7StreamsCarryOnAcrossRestarts(t *testing.T) {
	s := exclusive(t).create()
	ask := s.startEchoServer()
	var kills []func()
	for _, part := range []string{"scheduler", "node", "redis", "isolation"} {
		kills = append(kills, func() {
			require.NoError(t, s.Signal(s.ctx, part, syscall.SIGKILL))
			ask("after the death of " + part)
		})
	}
	s.streamThrough(kills...)
}

func TestPromise7ADroppedClientAttachesAgain(t *testing.T) {
	s := shared(t).create()
	var stdout, stderr bytes.Buffer
	errDropped := errors.New("dropped")
	result, err := s.Run(s.ctx, s.id, bash("seq 200000 & seq 100000 >&2; wait; exit 3"), client.Streams{
		Stderr: &stderr,
		Stdout: writerFunc(func(p []byte) (int, error) {
			n, _ := stdout.Write(p[:len(p)/2])
			return n, errDropped
		}),
	})
	require.ErrorIs(t, err, errDropped)

	result, err = s.Attach(s.ctx, s.id, result.Process.GetId(), result.Cursor, client.Streams{Stdout: &stdout, Stderr: &stderr})
	require.NoError(t, err)
	assert.EqualValues(t, 3, result.Exit.GetCode())
	assert.True(t, bytes.Equal(numbers(200000), stdout.Bytes()), "standard output differs")
	assert.True(t, bytes.Equal(numbers(100000), stderr.Bytes()), "standard error differs")
}

func TestPromise7ACursorFromBeforeARollbackIsAborted(t *testing.T) {
	s := shared(t).create()
	process := s.start(bash("echo hello; touch said; sleep infinity"))
	s.awaitScript("test -e said")
	snapshot := s.snapshot(full)
	stream, err := s.Processes.AttachProcess(s.ctx, &v1.AttachProcessRequest{Session: s.id, ProcessId: process})
	require.NoError(t, err)
	first, err := stream.Recv()
	require.NoError(t, err)

	s.rollback(snapshot)
	for err == nil {
		_, err = stream.Recv()
	}
	const why = "roll|epoch|history"
	refused(t, err, codes.Aborted, why)
	refused(t, errorOf(s.Attach(s.ctx, s.id, process, first.GetOutput().GetCursor(), client.Streams{})), codes.Aborted, why)

	s.must(s.Processes.SignalProcess(s.ctx, &v1.SignalProcessRequest{Session: s.id, ProcessId: process}))
	var output strings.Builder
	s.must(s.Attach(s.ctx, s.id, process, nil, client.Streams{Stdout: &output}))
	assert.Equal(t, "hello\n", output.String())
}

func TestPromise7AGapIsReported(t *testing.T) {
	s := shared(t).create()
	process := s.start(bash("seq 3000000; touch done"))
	s.awaitScript("test -e done")
	var tail bytes.Buffer
	_, err := s.Attach(s.ctx, s.id, process, nil, client.Streams{Stdout: &tail})
	var gap *client.GapError
	require.ErrorAs(t, err, &gap)
	assert.NotZero(t, tail.Len())
	assert.True(t, bytes.Equal(numbers(3000000)[gap.StdoutBytes:], tail.Bytes()), "the gap and the rest do not add up")
}

// proc is the path under /proc of a part of the stack.
func (r *rig) proc(part, name string) string {
	return fmt.Sprintf("/proc/%d/%s", r.runningPID(part), name)
}

// peakMemory is the most that a part of the stack has held, in bytes.
func (r *rig) peakMemory(part string) (kibibytes int) {
	text, err := os.ReadFile(r.proc(part, "status"))
	require.NoError(r.t, err)
	_, line, _ := strings.Cut(string(text), "VmHWM:")
	_, err = fmt.Sscan(line, &kibibytes)
	require.NoError(r.t, err)
	return kibibytes * units.KiB
}

func TestPromise7AGibibyteReachesASlowReader(t *testing.T) {
	// Each block is numbered, so one that is lost, repeated or moved changes the sum.
	const writer = `
import os, sys, zlib
block, crc = os.urandom((1 << 20) - 8), 0
for i in range(1024):
    data = i.to_bytes(8, "big") + block
    crc = zlib.crc32(data, crc)
    sys.stdout.buffer.write(data)
print(crc, file=sys.stderr)`
	s := shared(t).create()
	sum, size := crc32.NewIEEE(), 0
	var stderr strings.Builder
	result, err := s.Run(s.ctx, s.id, &v1.Command{Args: []string{"python3", "-c", writer}}, client.Streams{
		Stderr: &stderr,
		Stdout: writerFunc(func(p []byte) (int, error) {
			if size/(256*units.MiB) != (size+len(p))/(256*units.MiB) {
				time.Sleep(time.Second)
			}
			size += len(p)
			return sum.Write(p)
		}),
	})
	require.NoError(t, err)
	require.Zero(t, result.Exit.GetCode(), stderr.String())
	assert.Equal(t, units.GiB, size)
	assert.Equal(t, fmt.Sprintln(sum.Sum32()), stderr.String())
	for _, part := range []string{"scheduler", "node"} {
		assert.Less(t, s.peakMemory(part), 256*units.MiB, part)
	}
}

func TestPromise7AKillOrTimeoutEndsTheWholeTree(t *testing.T) {
	const tree = `sleep 1001 & (setsid sleep 1002 &); sudo sh -c 'trap "" TERM HUP; sleep 1003' & wait`
	s := shared(t).create()
	s.start(&v1.Command{Args: []string{"sleep", "2000"}})
	onlyTheBystander := func() { s.awaitScript(`test "$(pgrep -ax sleep | cut -d' ' -f3)" = 2000`) }

	process := s.start(bash(tree))
	s.awaitScript(`test "$(pgrep -cx sleep)" = 4`)
	s.must(s.Processes.SignalProcess(s.ctx, &v1.SignalProcessRequest{Session: s.id, ProcessId: process}))
	result, err := s.Attach(s.ctx, s.id, process, nil, client.Streams{})
	require.NoError(t, err)
	assert.EqualValues(t, 128+syscall.SIGKILL, result.Exit.GetCode())
	onlyTheBystander()

	command := bash(tree)
	command.Timeout = durationpb.New(stack.Scaled(time.Second))
	_, exit := s.exec(command)
	assert.Equal(t, v1.ExitReason_EXIT_REASON_TIMED_OUT, exit.GetReason())
	onlyTheBystander()
}

func TestTransfersCarryOnAcrossASnapshot(t *testing.T) {
	s := shared(t).create()
	var seed [32]byte
	rand.Read(seed[:])
	data := make([]byte, 24*units.MiB)
	s.must(mathrand.NewChaCha8(seed).Read(data))
	halfWay := func() client.TransferOptions {
		taken := false
		return client.TransferOptions{OnProgress: func(done uint64) {
			if !taken && done > uint64(len(data)/3) {
				taken = true
				assert.NoError(t, errorOf(s.Snapshots.CreateSnapshot(s.ctx, &v1.CreateSnapshotRequest{Session: s.id, Kind: full})))
			}
		}}
	}

	require.NoError(t, s.Upload(s.ctx, s.id, "new/data", bytes.NewReader(data), halfWay()))
	assert.Equal(t, fmt.Sprintf("%x  -", sha256.Sum256(data)), s.sh("sha256sum <new/data"))
	var back bytes.Buffer
	require.NoError(t, s.Download(s.ctx, s.id, "new/data", &back, halfWay()))
	assert.True(t, bytes.Equal(data, back.Bytes()), "the download differs")
	assert.Len(t, s.snapshots(), 2)
}

func TestAForkOrRollbackKeepsNothingOfAnUnfinishedUpload(t *testing.T) {
	const leftovers = `find ~ /tmp -name '.coppice-upload-*'`
	s := shared(t).create()
	source, feed := io.Pipe()
	uploaded := make(chan error, 1)
	go func() { uploaded <- s.Upload(s.ctx, s.id, "new/data", source, client.TransferOptions{}) }()
	s.must(feed.Write(bytes.Repeat([]byte("x"), 4*units.MiB)))
	s.awaitScript(leftovers + " -size +1M | grep .")
	halfWay := s.snapshot(full)
	require.NoError(t, errors.Join(feed.Close(), <-uploaded))
	assert.Empty(t, s.sh(leftovers))

	booted, err := s.Sessions.ForkSession(s.ctx, &v1.ForkSessionRequest{Session: s.id, DiskOnly: true, Point: &v1.ForkSessionRequest_Snapshot{Snapshot: halfWay}})
	require.NoError(t, err)
	assert.Empty(t, s.own(booted.GetSessions()[0].GetId()).sh("ls -A new; "+leftovers))
	s.rollback(halfWay)
	s.awaitScript(`test -z "$(ls -A new; ` + leftovers + `)"`)
}
