package process

import (
	"cmp"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/account"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	defaultColumns, defaultRows = 80, 24
	// endOfFile is Ctrl-D.
	endOfFile = 0x04
)

func (s *stdio) openTerminal(size *coppicev1.TerminalSize, user account.User) error {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	s.terminal = os.NewFile(uintptr(master), "terminal")
	s.outputs = []*os.File{s.terminal}
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return err
	}
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	if err != nil {
		return err
	}
	slave, err := unix.Open(fmt.Sprintf("/dev/pts/%d", number), flags, 0)
	if err != nil {
		return err
	}
	s.child, s.opened = [3]int{slave, slave, slave}, []int{slave}
	if err := unix.Fchown(slave, int(user.UID), -1); err != nil {
		return err
	}
	return resize(s.terminal, size)
}

func resize(terminal *os.File, size *coppicev1.TerminalSize) error {
	raw, err := terminal.SyscallConn()
	if err != nil {
		return err
	}
	window := &unix.Winsize{Col: uint16(cmp.Or(size.GetColumns(), defaultColumns)), Row: uint16(cmp.Or(size.GetRows(), defaultRows))}
	closed := raw.Control(func(fd uintptr) { err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, window) })
	return cmp.Or(closed, err)
}

// terminalInput closes the input by typing Ctrl-D.
type terminalInput struct {
	pipeInput
	midLine bool
}

func (in *terminalInput) Write(p []byte) (int, error) {
	last := p[len(p)-1]
	in.midLine = last != '\n' && last != '\r' && last != endOfFile
	return in.pipeInput.Write(p)
}

func (in *terminalInput) Close() error {
	keys := []byte{endOfFile}
	if in.midLine {
		keys = append(keys, endOfFile) // The first only flushes the line.
	}
	_, _ = in.file.Write(keys) // This fails if the process has already exited.
	return nil
}
