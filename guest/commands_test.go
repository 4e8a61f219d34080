package main

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func testIdentity(t *testing.T, s *sandbox) {
	s.sh("echo '10.0.0.1 mine' | sudo tee -a /etc/hosts; sudo usermod -aG sudo user")
	s.bind("second")
	assert.Equal(t, "second second second", s.sh("echo $(hostname) $(cat /etc/hostname) $COPPICE_SESSION_ID"))
	s.sh("getent hosts localhost && getent hosts second && getent hosts mine && ! grep " + s.id + " /etc/hosts")
	assert.Equal(t, "nameserver 100.64.0.1", s.sh("cat /etc/resolv.conf"))
	assert.Equal(t, "user sudo /home/user /home/user", s.sh("echo $(id -Gn) $HOME $PWD >/dev/stdout"))

	command := shell("echo $A $B $USER $PWD; echo oops >&2; exit 3")
	command.Env, command.User, command.Cwd = map[string]string{"B": "command"}, "0", "/tmp"
	r := s.run(command)
	assert.Equal(t, "session command root /tmp\n", string(r.stdout))
	assert.Equal(t, "oops\n", string(r.stderr))
	assert.EqualValues(t, 3, r.exit.GetCode())

	s.sh("sudo bash -ec 'for n in $(seq 64); do kill -n $n 1; done'")
	assert.Empty(t, s.sh("trap -p"), "no signal is inherited as ignored")
}

func testBadCommands(t *testing.T, s *sandbox) {
	s.sh(`printf '#!/bin/sh\r\n' >crlf; echo true >bare; touch plain; chmod +x crlf bare`)
	for _, bad := range []struct {
		command *coppicev1.Command
		code    codes.Code
		want    string
	}{
		{&coppicev1.Command{Args: []string{"nope"}}, codes.InvalidArgument, `"nope"`},
		{&coppicev1.Command{Args: []string{"./crlf"}}, codes.InvalidArgument, "CRLF"},
		{&coppicev1.Command{Args: []string{"./bare"}}, codes.InvalidArgument, "#!"},
		{&coppicev1.Command{Args: []string{"./plain"}}, codes.PermissionDenied, "chmod"},
		{&coppicev1.Command{Args: []string{"true", "\x00"}}, codes.InvalidArgument, "NUL"},
		{&coppicev1.Command{Args: []string{"true"}, Cwd: "/nope"}, codes.InvalidArgument, `"/nope"`},
		{&coppicev1.Command{Args: []string{"true"}, Cwd: "/root"}, codes.PermissionDenied, `"/root"`},
		{&coppicev1.Command{Args: []string{"true"}, User: "nope"}, codes.InvalidArgument, `"nope"`},
		{&coppicev1.Command{Args: []string{"true"}, User: "4294967295"}, codes.InvalidArgument, "no user"},
	} {
		_, err := s.StartProcess(s.ctx, &guestv1.StartProcessRequest{Id: newID(), Command: bad.command})
		assert.Equal(t, bad.code, status.Code(err), "%v", err)
		assert.ErrorContains(t, err, bad.want)
	}
	_, err := s.GetProcess(s.ctx, &guestv1.GetProcessRequest{Id: "nope"})
	s.requireCode(codes.NotFound, err)
}

func testInput(t *testing.T, s *sandbox) {
	id := s.spawn(&coppicev1.Command{Args: []string{"cat"}, Stdin: true})
	write := func(request *guestv1.WriteInputRequest) error {
		request.Id = id
		_, err := s.WriteInput(s.ctx, request)
		return err
	}
	for range 2 {
		require.NoError(t, write(&guestv1.WriteInputRequest{CallId: "a", Data: []byte("abc")}))
	}
	s.requireCode(codes.OutOfRange, write(&guestv1.WriteInputRequest{Offset: new(uint64(4)), Data: []byte("e")}))
	for range 2 {
		require.NoError(t, write(&guestv1.WriteInputRequest{Offset: new(uint64(2)), Data: []byte("cd"), Close: true}))
		assert.Equal(t, "abcd", string(s.wait(id).stdout))
	}

	id = s.spawn(&coppicev1.Command{Args: []string{"true"}, Stdin: true})
	s.wait(id)
	s.requireCode(codes.FailedPrecondition, write(&guestv1.WriteInputRequest{Data: []byte("late")}))
}

func testTerminal(t *testing.T, s *sandbox) {
	command := shell("read; stty size; echo $TERM >/dev/tty; wc -c")
	command.Terminal = &coppicev1.TerminalSize{}
	id := s.spawn(command)
	_, err := s.ResizeTerminal(s.ctx, &guestv1.ResizeTerminalRequest{Id: id, Size: &coppicev1.TerminalSize{Columns: 100, Rows: 30}})
	require.NoError(t, err)
	_, err = s.WriteInput(s.ctx, &guestv1.WriteInputRequest{Id: id, Data: []byte("go\nabc"), Close: true})
	require.NoError(t, err)
	assert.Contains(t, string(s.wait(id).stdout), "30 100\r\nxterm-256color\r\n3\r\n")

	command = shell("seq 20000")
	command.Terminal = &coppicev1.TerminalSize{}
	assert.Len(t, strings.Fields(string(s.run(command).stdout)), 20000)

	command.Args = []string{"sleep", "1000"}
	id = s.spawn(command)
	_, err = s.WriteInput(s.ctx, &guestv1.WriteInputRequest{Id: id, Data: []byte{3}})
	require.NoError(t, err)
	assert.EqualValues(t, 130, s.wait(id).exit.GetCode())
}

func testTrees(t *testing.T, s *sandbox) {
	const escapes = "setsid sleep 1000 & (sleep 1000 &); sudo sleep 1000 & "
	for _, signal := range []uint32{9, 15} {
		id := s.spawn(shell(escapes))
		assert.Zero(t, s.wait(id).exit.GetCode())
		s.untilSleepers("3")
		s.signal(id, signal)
		s.untilSleepers("0")
	}

	command := shell(escapes + "wait")
	command.Timeout = durationpb.New(500 * time.Millisecond)
	assert.Equal(t, coppicev1.ExitReason_EXIT_REASON_TIMED_OUT, s.run(command).exit.GetReason())
	s.untilSleepers("0")

	assert.Equal(t, "up", s.sh("(until [ -e go ]; do sleep .01; done; seq 500000; touch survived) & echo up"))
	s.sh("touch go; until [ -e survived ]; do sleep .01; done")
	s.until("the groups of earlier commands are removed", func() bool {
		return s.sh(`grep -cx "0::$(ls -dv /sys/fs/cgroup/commands/*/ | head -1 | sed 's|^/sys/fs/cgroup||; s|/$||')" /proc/self/cgroup || true`) == "1"
	})
}

func testSpareSupplies(t *testing.T, s *sandbox) {
	for _, user := range []string{"root", "user", "user", "7", "root"} {
		command := shell("echo out >/dev/stdout; echo err >/dev/stderr; stat -Lc %u /dev/stdout /dev/stderr | grep -cx $UID")
		command.User = user
		r := s.run(command)
		assert.Equal(t, "out\n2\nerr\n", string(r.stdout)+string(r.stderr), user)
	}

	// Once the command's own group is all that is left, the daemon's spare one has been removed.
	s.sh(`sleep .1; cd /sys/fs/cgroup/commands; until [ $(ls -d */ | wc -l) = 1 ]; do sudo rmdir */ || true; done`)
	assert.Equal(t, "3", s.sh("ls /proc/self/fd | tail -1"), "a command inherits only its own pipes")
}

func testLateOutput(t *testing.T, s *sandbox) {
	// When the shell exits, tee still has more to write than a pipe holds.
	assert.Len(t, strings.Fields(s.sh("exec > >(tee log) 2>&1; seq 200000")), 200000)

	for _, terminal := range []*coppicev1.TerminalSize{nil, {}} {
		command := shell("rm -f go; (until [ -e go ]; do sleep .01; done; echo late; sleep 1000) & echo early")
		command.Terminal = terminal
		id := s.spawn(command)
		words := func() string { return strings.Join(strings.Fields(string(s.wait(id).stdout)), " ") }
		assert.Equal(t, "early", words())
		s.sh("touch go")
		s.until("the late output is readable", func() bool { return words() == "early late" })
		s.signal(id, 9)
	}

	flood := newID()
	r, err := s.read(&guestv1.ReadOutputRequest{Id: flood, Start: shell("yes &")})
	require.NoError(t, err)
	assert.Zero(t, r.exit.GetCode())
	assert.Zero(t, s.wait(flood).exit.GetCode(), "a later reader ends too")
	s.signal(flood, 9)
}

func testOutput(t *testing.T, s *sandbox) {
	const size = 20 << 20
	id := s.spawn(shell(fmt.Sprintf("head -c %d /dev/zero", size)))
	s.until("it ends unread", func() bool {
		got, err := s.GetProcess(s.ctx, &guestv1.GetProcessRequest{Id: id})
		require.NoError(t, err)
		return got.GetProcess().GetExit() != nil
	})
	r := s.wait(id)
	assert.Positive(t, r.gap)
	assert.EqualValues(t, size, r.gap+uint64(len(r.stdout)))

	for range 2 {
		_, err := s.read(&guestv1.ReadOutputRequest{Id: "once", Start: shell("echo ran >>log")})
		require.NoError(t, err)
	}
	assert.Equal(t, "ran", s.sh("cat log"))

	first, err := s.ListProcesses(s.ctx, &guestv1.ListProcessesRequest{IncludeEnded: true, PageSize: 1})
	require.NoError(t, err)
	rest, err := s.ListProcesses(s.ctx, &guestv1.ListProcessesRequest{IncludeEnded: true, PageToken: first.GetNextPageToken()})
	require.NoError(t, err)
	require.Len(t, rest.GetProcesses(), 2)
	assert.Equal(t, []string{id, "once"}, []string{first.GetProcesses()[0].GetId(), rest.GetProcesses()[0].GetId()})
}

// testCheckpoint interrupts a stream while the writer is blocked and the flow-control windows are
// full.
func testCheckpoint(t *testing.T, s *sandbox) {
	stream, err := s.ReadOutput(s.ctx, &guestv1.ReadOutputRequest{Id: "big", Start: shell("head -c 16M /dev/urandom | tee copy")})
	require.NoError(t, err)
	var head []byte
	for len(head) < 8<<20 {
		step, err := stream.Recv()
		require.NoError(t, err)
		head = append(head, step.GetOutput().GetStdout()...)
	}
	sleeper := s.spawn(&coppicev1.Command{Args: []string{"sleep", "1000"}, Terminal: &coppicev1.TerminalSize{}})
	require.NoError(t, s.openUpload(&guestv1.OpenUploadRequest{Id: "up", Location: at("uploaded")}))

	checkpoint, disk := filepath.Join(s.volume, newID()), ""
	require.NoError(t, os.Mkdir(checkpoint, 0o750))
	s.whilePaused(func() {
		_, err := s.driver.Checkpoint(s.ctx, &isolationv1.CheckpointRequest{Handle: s.handle, CheckpointDir: checkpoint})
		require.NoError(t, err)
		disk = s.clone(t, s.disk)
	})
	s.bind(s.id)

	for _, side := range []*sandbox{s, s.start(t, disk, checkpoint)} {
		rest, err := side.read(&guestv1.ReadOutputRequest{Id: "big", Cursor: &coppicev1.Cursor{StdoutOffset: uint64(len(head))}})
		require.NoError(t, err)
		assert.Zero(t, rest.gap)
		assert.Equal(t, fmt.Sprintf("%x  copy", sha256.Sum256(append(head, rest.stdout...))), side.sh("sha256sum copy"))
		_, err = side.WriteInput(s.ctx, &guestv1.WriteInputRequest{Id: "up", Data: []byte("late"), Close: true})
		require.NoError(t, err)
		assert.Equal(t, side.id+" late user", side.sh("echo $(hostname) $(cat uploaded) $(stat -c %U uploaded)"))
		side.signal(sleeper, 9)
		assert.EqualValues(t, 137, side.wait(sleeper).exit.GetCode())
	}
}

func testFrozenTimeout(t *testing.T, s *sandbox) {
	const timeout, frozen = 2 * time.Second, 2 * time.Second
	began := time.Now()
	id := s.spawn(&coppicev1.Command{Args: []string{"sleep", "1000"}, Timeout: durationpb.New(timeout)})
	s.whilePaused(func() { time.Sleep(frozen) })
	assert.Equal(t, coppicev1.ExitReason_EXIT_REASON_TIMED_OUT, s.wait(id).exit.GetReason())
	assert.Greater(t, time.Since(began), timeout+frozen/2)
}

func testForkBomb(t *testing.T, s *sandbox) {
	id := s.spawn(&coppicev1.Command{User: "root", Args: []string{"perl", "-e", "while (1) { defined fork or select undef, undef, undef, 0.05 }"}})
	s.until("the process table is full", func() bool {
		_, err := s.StartProcess(s.ctx, &guestv1.StartProcessRequest{Id: newID(), Command: shell("true")})
		return status.Code(err) == codes.ResourceExhausted
	})
	_, err := s.StatFile(s.ctx, &guestv1.StatFileRequest{Location: at("/etc")})
	require.NoError(t, err)
	s.signal(id, 9)
	assert.EqualValues(t, 137, s.wait(id).exit.GetCode())
	s.until("the bomb is gone", func() bool {
		r, _ := s.read(&guestv1.ReadOutputRequest{Id: newID(), Start: &coppicev1.Command{Args: []string{"pgrep", "-cx", "perl"}}})
		return string(r.stdout) == "0\n"
	})
}

func testOutOfMemory(t *testing.T, s *sandbox) {
	s.spawn(shell("sleep 1000"))
	s.sh(`python3 -c 'x = b"x" * (180 << 20)'`)
	for range 2 {
		r := s.run(shell(`python3 -c 'x = [b"x" * (1 << 20) for _ in range(2000)]'; echo on`))
		assert.Equal(t, coppicev1.ExitReason_EXIT_REASON_OUT_OF_MEMORY, r.exit.GetReason(), "%s", r.stderr)
	}
	s.run(shell("dd if=/dev/zero of=/dev/shm/fill bs=1M count=2000"))
	s.sh("rm /dev/shm/fill")
	s.untilSleepers("1")
}

func testFullDisk(t *testing.T, s *sandbox) {
	s.sh("echo old >kept; sudo sh -c 'for size in 64M 1M 4K; do while fallocate -l $size $(mktemp -p /var); do :; done; done'")
	s.requireCode(codes.ResourceExhausted, s.upload(&guestv1.OpenUploadRequest{Location: at("kept")}, bytes.Repeat([]byte("x"), 4<<20)))
	s.bind("full")
	assert.Equal(t, "full\nold", s.sh("getent hosts full >/dev/null; cat /etc/hostname kept; ls -A | grep upload || true"))
}
