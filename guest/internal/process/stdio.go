package process

import (
	"errors"
	"io"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/account"
)

// pipeSize lets a command keep writing while the daemon sends a chunk.
const pipeSize = 256 << 10

// stdio holds both ends of a command's standard input and outputs.
type stdio struct {
	child  [3]int
	opened []int    // the child's ends, to close once it has them
	input  *os.File // nil if the command takes none
	// inputName is what /proc calls the input's pipe, if it is one.
	inputName string
	outputs   []*os.File // indexed by stream.Pipe
	terminal  *os.File   // if set, it is the input and the one output
}

// openStdio takes the output pipes from supplies, unless the command has a terminal.
func openStdio(l *launch, supplies *supplies, null *os.File) (*stdio, error) {
	s := &stdio{}
	var err error
	if size := l.command.GetTerminal(); size != nil {
		err = s.openTerminal(size, l.user)
	} else {
		err = s.openPipes(l, supplies, null)
	}
	if err != nil {
		s.closeChildEnds()
		s.close()
	}
	return s, err
}

func (s *stdio) openPipes(l *launch, supplies *supplies, null *os.File) (err error) {
	attach := func(number int, p pipe) {
		s.child[number], s.opened = p.theirs, append(s.opened, p.theirs)
		err = errors.Join(err, p.giveTo(ownerOf(l.user)))
	}
	s.child[0] = int(null.Fd())
	if l.command.GetStdin() {
		input, err := openPipe(true)
		if err != nil {
			return err
		}
		s.input = input.ours
		s.inputName, _ = os.Readlink("/proc/self/fd/" + strconv.Itoa(input.theirs))
		attach(0, input)
	}
	for i, output := range supplies.outputs {
		s.outputs = append(s.outputs, output.ours)
		attach(1+i, output)
	}
	supplies.outputs = nil
	return err
}

// pipe connects the daemon and a command.
type pipe struct {
	ours   *os.File
	theirs int
	owner  owner
}

// owner is root if it is zero.
type owner struct{ uid, gid uint32 }

func ownerOf(user account.User) owner { return owner{user.UID, user.GID} }

func openPipe(input bool) (pipe, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return pipe{}, err
	}
	ours, theirs := ends[0], ends[1]
	if input {
		ours, theirs = theirs, ours
	}
	_, _ = unix.FcntlInt(uintptr(ours), unix.F_SETPIPE_SZ, pipeSize) // only speed depends on it
	if _, err := unix.FcntlInt(uintptr(ours), unix.F_SETFL, unix.O_NONBLOCK); err != nil {
		return pipe{}, errors.Join(err, unix.Close(ours), unix.Close(theirs))
	}
	return pipe{ours: os.NewFile(uintptr(ours), "pipe"), theirs: theirs}, nil
}

// giveTo changes the pipe's owner. Nobody else can open it again, as /dev/stdout.
func (p *pipe) giveTo(to owner) error {
	if p.owner == to {
		return nil
	}
	p.owner = to
	return unix.Fchown(p.theirs, int(to.uid), int(to.gid))
}

func (s *stdio) closeChildEnds() {
	for _, fd := range s.opened {
		_ = unix.Close(fd)
	}
}

func (s *stdio) close() {
	for _, file := range append(s.outputs, s.input) {
		_ = file.Close()
	}
}

// sink returns what the command's input is written to.
func (s *stdio) sink() io.WriteCloser {
	if s.terminal != nil {
		return &terminalInput{pipeInput: pipeInput{s.terminal}}
	}
	return pipeInput{s.input}
}

// mainEnded makes further input fail, and tells the pumps to finish.
func (s *stdio) mainEnded() {
	now := time.Now()
	for _, file := range s.outputs {
		_ = file.SetDeadline(now)
	}
	if s.terminal == nil {
		_ = s.input.Close()
	}
}

type pipeInput struct{ file *os.File }

func (in pipeInput) Write(p []byte) (int, error) {
	if in.file == nil {
		return 0, status.Error(codes.FailedPrecondition, "the process takes no input: start it with stdin or a terminal")
	}
	n, err := in.file.Write(p)
	if err != nil {
		return n, status.Error(codes.FailedPrecondition, "the process has ended or closed its input, and takes no more")
	}
	return n, nil
}

func (in pipeInput) Close() error {
	_ = in.file.Close() // it is closed already if the process has ended
	return nil
}
