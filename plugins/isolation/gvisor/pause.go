package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The sentry counts pauses, does not report the count, and crashes on one resume too many. So
// sending a request and recording it must be atomic, even if the plugin is killed. sendfile(2)
// provides that. The pause file holds a cursor followed by both requests. The cursor is
// memory-mapped and passed to sendfile as its offset, so the kernel advances it past whatever it
// sends. A sandbox is paused when the cursor is between the two requests.
const (
	pauseRequest  = `{"method":"containerManager.Pause","arg":null}`
	resumeRequest = `{"method":"containerManager.Resume","arg":null}`

	cursorSize   = 8
	pauseOffset  = cursorSize
	resumeOffset = pauseOffset + int64(len(pauseRequest))
)

// noCopyOnWrite is Linux's FS_NOCOW_FL.
const noCopyOnWrite = 0x00800000

// writePauseFile preallocates the file without copy-on-write, so that a sandbox can still be
// resumed when the disk is full.
func (s sandbox) writePauseFile() error {
	file, err := os.OpenFile(s.path(pauseFile), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	// Only btrfs has the flag, and only btrfs needs it.
	_ = unix.IoctlSetPointerInt(int(file.Fd()), unix.FS_IOC_SETFLAGS, noCopyOnWrite)
	if err := unix.Fallocate(int(file.Fd()), 0, 0, int64(os.Getpagesize())); err != nil {
		return os.NewSyscallError("fallocate", err)
	}
	_, err = file.WriteAt([]byte(pauseRequest+resumeRequest), pauseOffset)
	return err
}

func (s sandbox) paused() (bool, error) {
	content, err := os.ReadFile(s.path(pauseFile))
	if err != nil {
		return false, err
	}
	return int64(binary.NativeEndian.Uint64(content)) == resumeOffset, nil
}

func (s sandbox) setPaused(conn *control, want bool) error {
	paused, err := s.paused()
	if err != nil || paused == want {
		return err
	}
	offset, request := resumeOffset, resumeRequest
	if want {
		offset, request = pauseOffset, pauseRequest
	}
	if err := s.sendAndRecord(conn, offset, len(request)); err != nil {
		return fmt.Errorf("send %s: %w", request, err)
	}
	return conn.readReply(nil)
}

func (s sandbox) sendAndRecord(conn *control, offset int64, length int) error {
	file, err := os.OpenFile(s.path(pauseFile), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	// Unlike a store to the mapping, this fails cleanly when the disk is full.
	if _, err := file.WriteAt(binary.NativeEndian.AppendUint64(nil, uint64(offset)), 0); err != nil {
		return err
	}
	mapped, err := unix.Mmap(int(file.Fd()), 0, cursorSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(mapped) }()
	// Fault the page in as writable now, since the kernel refuses page faults for a dying process.
	if _, err := file.ReadAt(mapped, 0); err != nil {
		return err
	}
	socket, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var sendErr error
	err = socket.Control(func(fd uintptr) {
		_, sendErr = unix.Sendfile(int(fd), int(file.Fd()), (*int64)(unsafe.Pointer(&mapped[0])), length)
	})
	return errors.Join(err, sendErr)
}
