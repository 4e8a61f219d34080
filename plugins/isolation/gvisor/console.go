package main

import (
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	consoleSize = 64 << 10
	// maxExcerpt is the contract's limit on the message that says why a sandbox ended.
	maxExcerpt = 1 << 10
)

// consoles holds the output of runsc and of each guest daemon. A console is a memfd of fixed size,
// so a guest can neither fill the host with it nor block on it. Consoles are only used to explain
// failures, and are lost when the plugin restarts.
type consoles struct{ files sync.Map }

func (c *consoles) open(s sandbox) (*os.File, error) {
	fd, err := unix.MemfdCreate("console", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "console")
	c.close(s)
	c.files.Store(s.id, file)
	err = file.Truncate(consoleSize)
	_, sealErr := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	return file, errors.Join(err, sealErr)
}

func (c *consoles) close(s sandbox) {
	if file, ok := c.files.LoadAndDelete(s.id); ok {
		_ = file.(*os.File).Close()
	}
}

// exitMessage returns the start of the sentry's panic, or else the end of the console.
func (c *consoles) exitMessage(s sandbox) string {
	if log, err := os.Open(s.path(panicFile)); err == nil {
		defer log.Close()
		if text, _ := io.ReadAll(io.LimitReader(log, maxExcerpt)); len(text) > 0 {
			return excerpt(text)
		}
	}
	file, ok := c.files.Load(s.id)
	if !ok {
		return ""
	}
	text := make([]byte, consoleSize)
	_, _ = file.(*os.File).ReadAt(text, 0)
	text = bytes.ReplaceAll(text, []byte{0}, nil)
	return excerpt(text[max(0, len(text)-maxExcerpt):])
}

// excerpt returns the start of some output as valid UTF-8.
func excerpt(output []byte) string {
	return strings.TrimSpace(strings.ToValidUTF8(string(output[:min(len(output), maxExcerpt)]), ""))
}
