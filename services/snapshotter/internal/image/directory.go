package image

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
)

const (
	maxEntries  = 1024
	maxFileSize = 16 << 40

	// The node's group must be able to read fetched files.
	fileMode = 0o640
	dirMode  = 0o750
)

// scanDir lists an image's directories and files in m, without their content.
func scanDir(root *os.Root, m *manifest) error {
	return fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		info, err := entry.Info()
		refuse := func(why string) error {
			return status.Errorf(codes.InvalidArgument, "%q in %s cannot be stored: %s", name, root.Name(), why)
		}
		switch {
		case !utf8.ValidString(name):
			return refuse("its name is not UTF-8")
		case err != nil:
			return err
		case len(m.Directories)+len(m.Files) == maxEntries:
			return refuse("an image may have at most 1,024 files and directories")
		case info.IsDir() && !strings.Contains(name, "/"):
			m.Directories = append(m.Directories, name)
		case !info.Mode().IsRegular():
			return refuse("an image may hold only regular files, at most one directory deep")
		case info.Size() > maxFileSize:
			return refuse("a file may have at most 16 TiB")
		default:
			m.Files = append(m.Files, &storedv1.File{Path: name, Size: uint64(info.Size())})
		}
		return nil
	})
}

// prepareDir creates m's directories. It removes what an earlier fetch of the same files left, and
// refuses a directory that holds anything else.
func prepareDir(root *os.Root, m *manifest) error {
	var leftovers []string
	if err := fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." || (entry.IsDir() && slices.Contains(m.GetDirectories(), name)) {
			return err
		}
		if !slices.ContainsFunc(m.GetFiles(), func(file *storedv1.File) bool { return file.GetPath() == name }) {
			return status.Errorf(codes.FailedPrecondition, "%s holds %q: fetch into an empty directory", root.Name(), name)
		}
		leftovers = append(leftovers, name)
		return nil
	}); err != nil {
		return err
	}
	for _, name := range leftovers {
		if err := root.Remove(name); err != nil {
			return err
		}
	}
	for _, name := range m.GetDirectories() {
		if err := root.Mkdir(name, dirMode); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		// The umask may have removed the group's permissions. An inherited setgid bit is kept.
		info, err := root.Stat(name)
		if err == nil && info.Mode().Perm() != dirMode {
			err = root.Chmod(name, dirMode|info.Mode()&fs.ModeSetgid)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func syncDirectories(root *os.Root, m *manifest) error {
	for _, name := range append(slices.Clone(m.GetDirectories()), ".") {
		dir, err := root.Open(name)
		if err != nil {
			return err
		}
		if err := errors.Join(dir.Sync(), dir.Close()); err != nil {
			return err
		}
	}
	return nil
}
