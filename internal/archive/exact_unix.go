//go:build unix

package archive

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	xattrPrefix = "SCHILY.xattr."
	// maxXattr is Linux's limit on a value, and on the list of names.
	maxXattr = 64 << 10
)

// PackExact writes an exact archive of a directory or a file, which is named "." in it. It
// does not descend into other mounts, but does include their mount points if they are directories.
func PackExact(w io.Writer, name string) error {
	name, err := filepath.EvalSymlinks(name)
	if err != nil {
		return err
	}
	top, err := os.Stat(name)
	if err != nil {
		return err
	}
	return pack(w, packer{dir: name, annotate: func(header *tar.Header, source string, info fs.FileInfo) (bool, error) {
		stat := info.Sys().(*syscall.Stat_t)
		if stat.Dev != top.Sys().(*syscall.Stat_t).Dev {
			return true, nil
		}
		return false, addOwnership(header, source, stat)
	}}, top)
}

// UnpackExact is Unpack that also restores owners, set-id bits and extended attributes. Use it
// only inside a sandbox, where the archive's author is allowed to set those.
func UnpackExact(r io.Reader, dir string) error { return unpack(r, dir, restoreOwnership, nil) }

// Attributes reads the extended attributes of a path, without following a final link.
// It returns none if the filesystem does not support them.
func Attributes(name string) (map[string]string, error) {
	size, err := unix.Llistxattr(name, nil)
	if size <= 0 {
		if errors.Is(err, syscall.ENOTSUP) {
			err = nil
		}
		return nil, err
	}
	buffer, found := make([]byte, maxXattr), map[string]string{}
	if size, err = unix.Llistxattr(name, buffer); err != nil {
		return nil, err
	}
	for key := range strings.SplitSeq(strings.TrimSuffix(string(buffer[:size]), "\x00"), "\x00") {
		// An attribute may be listed and yet not be readable.
		if size, err := unix.Lgetxattr(name, key, buffer); err == nil {
			found[key] = string(buffer[:size])
		}
	}
	return found, nil
}

// addOwnership adds the owner and the extended attributes to a header.
func addOwnership(header *tar.Header, source string, stat *syscall.Stat_t) error {
	header.Uid, header.Gid, header.PAXRecords = int(stat.Uid), int(stat.Gid), map[string]string{}
	attributes, err := Attributes(source)
	for key, value := range attributes {
		header.PAXRecords[xattrPrefix+key] = value
	}
	return err
}

// restoreOwnership sets the owner first, because that clears capabilities. It clears set-id bits
// too, so the caller sets the mode afterwards.
func restoreOwnership(file *os.File, header *tar.Header) error {
	if err := file.Chown(header.Uid, header.Gid); err != nil {
		return err
	}
	for key, value := range header.PAXRecords {
		if key, ok := strings.CutPrefix(key, xattrPrefix); ok {
			if err := unix.Fsetxattr(int(file.Fd()), key, []byte(value), 0); err != nil {
				return &fs.PathError{Op: "set " + key + " of", Path: header.Name, Err: err}
			}
		}
	}
	return nil
}
