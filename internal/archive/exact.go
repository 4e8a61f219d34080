package archive

import (
	"archive/tar"
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	xattrPrefix = "SCHILY.xattr."
	// maxXattr is Linux's limit on a value, and on the list of names.
	maxXattr = 64 << 10
)

// Attributes reads the extended attributes of a path, without following a final link.
// A filesystem that has none gives none.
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
		// One that is listed need not be readable.
		if size, err := unix.Lgetxattr(name, key, buffer); err == nil {
			found[key] = string(buffer[:size])
		}
	}
	return found, nil
}

// describeExactly adds the owner and the extended attributes to a header.
func describeExactly(header *tar.Header, source string, stat *syscall.Stat_t) error {
	header.Uid, header.Gid, header.PAXRecords = int(stat.Uid), int(stat.Gid), map[string]string{}
	attributes, err := Attributes(source)
	for key, value := range attributes {
		header.PAXRecords[xattrPrefix+key] = value
	}
	return err
}

// own gives an entry its owner, and then what a change of owner takes away.
func (u *unpacker) own(name string, header *tar.Header) error {
	if err := u.root.Lchown(name, header.Uid, header.Gid); err != nil || header.Typeflag == tar.TypeSymlink {
		return err
	}
	file, err := u.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	for key, value := range header.PAXRecords {
		if key, ok := strings.CutPrefix(key, xattrPrefix); ok {
			if err := unix.Fsetxattr(int(file.Fd()), key, []byte(value), 0); err != nil {
				return &fs.PathError{Op: "set " + key + " of", Path: path.Clean(name), Err: err}
			}
		}
	}
	return file.Chmod(header.FileInfo().Mode())
}
