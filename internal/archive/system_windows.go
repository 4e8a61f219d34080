package archive

import (
	"archive/tar"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"time"
)

const regularFileFlags = os.O_RDONLY

// hardLinked finds no links, because a directory listing on Windows has no link counts. Each
// name is packed as a file of its own.
func hardLinked(fs.FileInfo) (inode, bool) { return inode{}, false }

// checkNames refuses the names that are ordinary in a sandbox but mean something else on Windows.
func checkNames(header *tar.Header) error {
	if _, err := filepath.Localize(path.Clean(header.Name)); err != nil {
		return fmt.Errorf("%w: %q is not a valid file name on Windows", ErrInvalid, header.Name)
	}
	// Merely following a link to a network share would send the user's credentials there.
	if filepath.VolumeName(header.Linkname) != "" {
		return fmt.Errorf("%w: %q is a link to a drive or a network share", ErrInvalid, header.Name)
	}
	return nil
}

func (u *unpacker) createFile(name string) (*os.File, error) {
	return u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
}

// setTime leaves a symbolic link alone, because os.Root.Chtimes would follow it.
func (u *unpacker) setTime(name string, modified time.Time) error {
	if info, err := u.root.Lstat(name); err != nil || info.Mode()&fs.ModeSymlink != 0 {
		return err
	}
	return u.root.Chtimes(name, modified, modified)
}
