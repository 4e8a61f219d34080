// Package files operates on the guest's files with the permissions of its users.
package files

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/guest/internal/account"
	"github.com/coppice/coppice/guest/internal/fault"
	"github.com/coppice/coppice/internal/filename"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Path is an absolute path, and the user who accesses it.
type Path struct {
	path     string
	user     account.User
	accounts account.Database
	// WithAttributes includes extended attributes in file information.
	WithAttributes bool
}

// Locate looks up a location's user and path.
func Locate(location *coppicev1.Location, defaultUser string) (Path, error) {
	accounts := account.Load()
	user, err := accounts.Lookup(cmp.Or(location.GetUser(), defaultUser))
	if err != nil {
		return Path{}, err
	}
	user.Privileged = location.GetPrivileged()
	return Path{user: user, accounts: accounts}.withPath(filename.FromMessage(location))
}

func (p Path) withPath(name string) (Path, error) {
	if name == "" || strings.ContainsRune(name, 0) {
		return Path{}, status.Errorf(codes.InvalidArgument, "%q is not a path: it must not be empty or hold a NUL byte", name)
	}
	p.path = p.user.Path(p.user.Home, name)
	return p, nil
}

// do runs f as the user, and wraps its error as "cannot VERB PATH".
func (p Path) do(verb string, f func() error) error {
	return p.wrap(verb, p.user.Do(f))
}

func (p Path) wrap(verb string, err error) error {
	return fault.Wrap(err, "%s %q as %s", verb, p.path, p.user.Name)
}

// Stat returns information about the file.
func (p Path) Stat(followLink bool) (file *coppicev1.FileInfo, err error) {
	err = p.do("stat", func() error {
		file, err = p.stat(p.path, followLink)
		return err
	})
	return file, err
}

// MakeDirectory creates the directory and its parents, unless it exists.
func (p Path) MakeDirectory() (file *coppicev1.FileInfo, created bool, err error) {
	err = p.do("make the directory", func() error {
		_, err := os.Stat(p.path)
		if err == nil {
			if file, err = p.stat(p.path, true); err == nil && file.GetType() != coppicev1.FileType_FILE_TYPE_DIRECTORY {
				return syscall.EEXIST
			}
			return err
		}
		if err := os.MkdirAll(p.path, 0o755); err != nil {
			return err
		}
		created = true
		file, err = p.stat(p.path, true)
		return err
	})
	return file, created, err
}

// Move renames the file, and creates the destination's parents.
func (p Path) Move(destination string) (file *coppicev1.FileInfo, err error) {
	to, err := p.withPath(destination)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(to.path, p.path+"/") {
		return nil, status.Errorf(codes.InvalidArgument, "cannot move %q into itself: name a destination outside it", p.path)
	}
	err = p.user.Do(func() error {
		if _, err := os.Lstat(p.path); err != nil {
			return err
		}
		if err := os.MkdirAll(path.Dir(to.path), 0o755); err != nil {
			return err
		}
		if err := syscall.Rename(p.path, to.path); err != nil {
			return err
		}
		file, err = p.stat(to.path, false)
		return err
	})
	return file, fault.Wrap(err, "move %q to %q as %s", p.path, to.path, p.user.Name)
}

// Remove removes the file, if it exists.
func (p Path) Remove(recursive bool) error {
	if p.path == "/" {
		return status.Error(codes.InvalidArgument, "cannot remove the root directory: delete the session instead")
	}
	return p.do("remove", func() error {
		if recursive {
			return os.RemoveAll(p.path)
		}
		err := os.Remove(p.path)
		if errors.Is(err, syscall.ENOTEMPTY) {
			return status.Errorf(codes.FailedPrecondition, "the directory %q is not empty: remove it recursively", p.path)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
}

func (p Path) stat(name string, followLink bool) (*coppicev1.FileInfo, error) {
	read := os.Lstat
	if followLink {
		read = os.Stat
	}
	info, err := read(name)
	if err != nil {
		return nil, err
	}
	return p.fileInfo(name, info), nil
}

func (p Path) fileInfo(name string, info fs.FileInfo) *coppicev1.FileInfo {
	raw := info.Sys().(*syscall.Stat_t)
	file := &coppicev1.FileInfo{
		Type: coppicev1.FileType_FILE_TYPE_OTHER, Size: uint64(info.Size()), Mode: raw.Mode & 0o7777,
		Owner: validUTF8(p.accounts.UserName(raw.Uid)), Group: validUTF8(p.accounts.GroupName(raw.Gid)), ModifyTime: timestamppb.New(info.ModTime()),
	}
	file.Path, file.RawPath = filename.ToFields(name)
	if p.WithAttributes {
		file.Attributes = attributesOf(name)
	}
	switch info.Mode().Type() {
	case 0:
		file.Type = coppicev1.FileType_FILE_TYPE_FILE
	case fs.ModeDir:
		file.Type = coppicev1.FileType_FILE_TYPE_DIRECTORY
	case fs.ModeSymlink:
		target, _ := os.Readlink(name) // Some links in /proc can be listed but not read.
		file.Type, file.LinkTarget = coppicev1.FileType_FILE_TYPE_SYMLINK, validUTF8(target)
	}
	return file
}

func validUTF8(name string) string { return strings.ToValidUTF8(name, "\uFFFD") }

// requireRegular refuses directories, and also devices and pipes, whose transfer might never end.
func requireRegular(name string, info fs.FileInfo) error {
	switch {
	case info.IsDir():
		return status.Errorf(codes.InvalidArgument, "%q is a directory: name a file, or copy it as an archive", name)
	case !info.Mode().IsRegular():
		return status.Errorf(codes.InvalidArgument, "%q is a device, pipe or socket: use a command to read or write it", name)
	default:
		return nil
	}
}
