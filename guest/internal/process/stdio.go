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

func openStdio(l *launch, null *os.File) (*stdio, error) {
	s := &stdio{}
	var err error
	if size := l.command.GetTerminal(); size != nil {
		err = s.openTerminal(size, l.user)
	} else {
		err = s.openPipes(l.command.GetStdin(), null, l.user)
	}
	if err != nil {
		s.closeChildEnds()
		s.close()
	}
	return s, err
}

func (s *stdio) openPipes(stdin bool, null *os.File, user account.User) error {
	s.child[0] = int(null.Fd())
	for i := range s.child {
		if i == 0 && !stdin {
			continue
		}
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return err
		}
		ours, theirs := ends[0], ends[1]
		if i == 0 {
			ours, theirs = theirs, ours
		}
		_, _ = unix.FcntlInt(uintptr(ours), unix.F_SETPIPE_SZ, pipeSize) // only speed depends on it
		_, err := unix.FcntlInt(uintptr(ours), unix.F_SETFL, unix.O_NONBLOCK)
		if file := os.NewFile(uintptr(ours), "pipe"); i == 0 {
			s.input = file
			s.inputName, _ = os.Readlink("/proc/self/fd/" + strconv.Itoa(theirs))
		} else {
			s.outputs = append(s.outputs, file)
		}
		s.child[i], s.opened = theirs, append(s.opened, theirs)
		// Only a pipe's owner can open it again, as /dev/stdout.
		if err := errors.Join(err, unix.Fchown(theirs, int(user.UID), int(user.GID))); err != nil {
			return err
		}
	}
	return nil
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
