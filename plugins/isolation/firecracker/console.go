package main

import (
	"bytes"
	"errors"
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

// consoles holds each guest's serial output and its Firecracker's log. A console is a memfd of
// fixed size, so a guest can neither fill the host with it nor block on it. Consoles are only used
// to explain failures, and are lost when the plugin restarts.
type consoles struct{ files sync.Map }

func (c *consoles) open(id string) (*os.File, error) {
	fd, err := unix.MemfdCreate("console", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "console")
	c.close(id)
	c.files.Store(id, file)
	err = file.Truncate(consoleSize)
	_, sealErr := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	return file, errors.Join(err, sealErr)
}

func (c *consoles) close(id string) {
	if file, ok := c.files.LoadAndDelete(id); ok {
		_ = file.(*os.File).Close()
	}
}

// exitMessage returns the end of a console, without the dump that follows a kernel panic.
func (c *consoles) exitMessage(id string) string {
	file, ok := c.files.Load(id)
	if !ok {
		return ""
	}
	content := make([]byte, consoleSize)
	_, _ = file.(*os.File).ReadAt(content, 0)
	var text []byte
	for line := range bytes.Lines(bytes.ReplaceAll(content, []byte{0}, nil)) {
		if text = append(text, line...); bytes.Contains(line, []byte("Kernel panic")) {
			break
		}
	}
	return strings.TrimSpace(strings.ToValidUTF8(string(text[max(0, len(text)-maxExcerpt):]), ""))
}
