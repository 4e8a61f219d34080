package filewrite

import (
	"io/fs"
	"os"
)

// HasOtherNames reports false, since Windows does not list that with a file.
func HasOtherNames(fs.FileInfo) bool { return false }

func idOf(fs.FileInfo) fileID { return fileID{} }

// SameOwner reports true, since a new file inherits its rights from its directory.
func SameOwner(_, _ fs.FileInfo) bool { return true }

// CheckRoom never fails, since nothing needs to be overwritten in place.
func CheckRoom(_, _ *os.File) error { return nil }
