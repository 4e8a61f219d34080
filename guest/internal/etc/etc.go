// Package etc edits the guest's configuration files. The guest may have put anything in their
// place, such as a named pipe, which must not hang the daemon.
package etc

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const maxSize = 16 << 20

func open(path string, flags int) (*os.File, []byte, error) {
	file, err := os.OpenFile(path, flags|unix.O_NONBLOCK|unix.O_NOCTTY, 0o644)
	if err != nil {
		return nil, nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxSize {
		return nil, nil, errors.Join(err, &fs.PathError{Op: "read", Path: path, Err: unix.EINVAL}, file.Close())
	}
	content, err := io.ReadAll(io.LimitReader(file, maxSize))
	if err != nil {
		return nil, nil, errors.Join(err, file.Close())
	}
	return file, content, nil
}

// Read returns the content of a regular file.
func Read(path string) ([]byte, error) {
	file, content, err := open(path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	return content, file.Close()
}

// Append adds lines to a file, unless it has them. It creates the file and its directory.
func Append(path string, lines []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	file, old, err := open(path, os.O_RDWR|os.O_CREATE|os.O_APPEND)
	if err != nil {
		return err
	}
	defer file.Close()
	if bytes.Contains(old, lines) {
		return nil
	}
	if len(old) > 0 && !bytes.HasSuffix(old, []byte("\n")) {
		lines = append([]byte("\n"), lines...)
	}
	if _, err = file.Write(lines); err != nil {
		return errors.Join(err, file.Truncate(int64(len(old))))
	}
	return nil
}

// Replace gives a path this content, whole or not at all, unless it has it. It creates the directory.
func Replace(path string, content []byte, mode fs.FileMode) error {
	if old, err := Read(path); err == nil && bytes.Equal(old, content) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	// Programs that read a whole directory of settings skip a name with a leading dot.
	temp, err := os.CreateTemp(filepath.Dir(path), ".coppice-")
	if err != nil {
		return err
	}
	_, err = temp.Write(content)
	if err = errors.Join(err, temp.Chmod(mode), temp.Close()); err == nil {
		err = os.Rename(temp.Name(), path)
	}
	if err != nil {
		_ = os.Remove(temp.Name())
	}
	return err
}
