// Package machine reads and sets the state of the whole sandbox: its host name, clock, entropy,
// disk size, processes and sockets.
package machine

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/guestnet"
)

const (
	hostnameFile, hostsFile = "/etc/hostname", "/etc/hosts"
	// ownLine marks the line of /etc/hosts that names the session.
	ownLine = "# this session"
	// maxHosts is the size above which /etc/hosts is left alone.
	maxHosts = 16 << 20
)

// PrepareNames writes the name resolution files at boot. Their blocks are then allocated, so
// SetName can rewrite them on a full disk.
func PrepareNames() error {
	const resolver = "/etc/resolv.conf"
	if info, err := os.Lstat(resolver); err == nil && info.Mode().Type() == fs.ModeSymlink {
		_ = os.Remove(resolver) // It points to the files of a resolver that does not run here.
	}
	return errors.Join(
		os.MkdirAll("/etc", 0o755),
		rewrite(resolver, func(string) string { return "nameserver " + guestnet.Gateway.Addr().String() + "\n" }),
		SetName("coppice"),
	)
}

// SetName sets the host name. The guest may have broken /etc/hostname or /etc/hosts, so errors in
// updating them are ignored.
func SetName(name string) error {
	if err := unix.Sethostname([]byte(name)); err != nil {
		return os.NewSyscallError("sethostname", err)
	}
	_ = rewrite(hostnameFile, func(string) string { return name + "\n" })
	_ = rewrite(hostsFile, func(old string) string { return hosts(old, name) })
	return nil
}

// WarmNames reads the files that SetName rewrites, which gVisor is slow to open after a restore.
func WarmNames() {
	for _, path := range []string{hostnameFile, hostsFile} {
		if unix.Access(path, unix.F_OK) == nil {
			_ = rewrite(path, func(old string) string { return old })
		}
	}
}

// hosts returns the old /etc/hosts with localhost and name in it.
func hosts(old, name string) string {
	var text strings.Builder
	hasLocalhost := false
	for line := range strings.Lines(old) {
		if strings.HasSuffix(strings.TrimSpace(line), ownLine) {
			continue
		}
		entry, _, _ := strings.Cut(line, "#")
		hasLocalhost = hasLocalhost || slices.Contains(strings.Fields(entry), "localhost")
		text.WriteString(strings.TrimSuffix(line, "\n") + "\n")
	}
	if !hasLocalhost {
		text.WriteString("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n")
	}
	return text.String() + "127.0.1.1\t" + name + " " + ownLine + "\n"
}

// rewrite edits a file in place, which needs no free space. It makes its own system calls, because
// a create waits for it and os.File would make twice as many.
func rewrite(path string, edit func(old string) string) error {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0o644)
	if err == nil {
		err = errors.Join(rewriteOpen(fd, edit), unix.Close(fd))
	}
	if err != nil {
		return &fs.PathError{Op: "rewrite", Path: path, Err: err}
	}
	return nil
}

func rewriteOpen(fd int, edit func(old string) string) error {
	var info unix.Stat_t
	if err := unix.Fstat(fd, &info); err != nil || info.Mode&unix.S_IFMT != unix.S_IFREG || info.Size > maxHosts {
		return cmp.Or(err, error(unix.EINVAL))
	}
	old := make([]byte, info.Size)
	if n, err := unix.Pread(fd, old, 0); n != len(old) {
		return cmp.Or(err, io.ErrUnexpectedEOF)
	}
	text := edit(string(old))
	if text == string(old) {
		return nil
	}
	if n, err := unix.Pwrite(fd, []byte(text), 0); n != len(text) {
		_, _ = unix.Pwrite(fd, old, 0)
		return errors.Join(cmp.Or(err, io.ErrShortWrite), unix.Ftruncate(fd, info.Size))
	}
	if len(text) < len(old) {
		return unix.Ftruncate(fd, int64(len(text)))
	}
	return nil
}
