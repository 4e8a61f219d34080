// Package machine reads and sets the state of the whole sandbox: its host name, clock, entropy,
// disk size, processes and sockets.
package machine

import (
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
	_ = rewrite("/etc/hostname", func(string) string { return name + "\n" })
	_ = rewrite("/etc/hosts", func(old string) string { return hosts(old, name) })
	return nil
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

// rewrite edits a file in place, which needs no free space.
func rewrite(path string, edit func(old string) string) error {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NONBLOCK|unix.O_NOCTTY, 0o644)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() || info.Size() > maxHosts {
		return &fs.PathError{Op: "rewrite", Path: path, Err: unix.EINVAL}
	}
	old := make([]byte, info.Size())
	if _, err := io.ReadFull(file, old); err != nil {
		return err
	}
	text := edit(string(old))
	if text == string(old) {
		return nil
	}
	if _, err := file.WriteAt([]byte(text), 0); err != nil {
		_, _ = file.WriteAt(old, 0)
		return errors.Join(err, file.Truncate(info.Size()))
	}
	if len(text) < len(old) {
		return file.Truncate(int64(len(text)))
	}
	return nil
}
