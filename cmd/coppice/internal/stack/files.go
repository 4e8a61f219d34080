package stack

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// Owner is a file's owner and permissions. The default user and group are root's.
type Owner struct {
	User, Group int
	Mode        os.FileMode
}

// WriteFile replaces a file atomically. It has its owner and mode before it has any content.
func WriteFile(path string, data []byte, to Owner) error {
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(to.Mode))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if err := file.Chown(to.User, to.Group); err != nil {
		return err
	}
	if _, err := file.Write(data); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// MakeDir creates a directory if it is missing, and sets its owner and mode.
func MakeDir(path string, to Owner) error {
	if err := os.MkdirAll(path, 0o755); err != nil {
		return err
	}
	return errors.Join(os.Chown(path, to.User, to.Group), os.Chmod(path, to.Mode))
}

// Exists reports whether a path exists and can be reached.
func Exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
