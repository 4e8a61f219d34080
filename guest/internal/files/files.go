// Package files works on the guest's files with the rights of its users.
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

// Place is an absolute path as some user sees it.
type Place struct {
	path     string
	user     account.User
	accounts account.Database
	// WithAttributes has descriptions hold extended attributes.
	WithAttributes bool
}

// Locate looks up a location's user and path.
func Locate(location *coppicev1.Location, defaultUser string) (Place, error) {
	accounts := account.Load()
	user, err := accounts.Lookup(cmp.Or(location.GetUser(), defaultUser))
	if err != nil {
		return Place{}, err
	}
	user.Privileged = location.GetPrivileged()
	return Place{user: user, accounts: accounts}.at(filename.FromMessage(location))
}

func (p Place) at(name string) (Place, error) {
	if name == "" || strings.ContainsRune(name, 0) {
		return Place{}, status.Errorf(codes.InvalidArgument, "%q is not a path: it must not be empty or hold a NUL byte", name)
	}
	p.path = p.user.Path(p.user.Home, name)
	return p, nil
}

// do runs f as the user, and words its error as "cannot VERB PATH".
func (p Place) do(verb string, f func() error) error {
	return p.cannot(verb, p.user.Do(f))
}

func (p Place) cannot(verb string, err error) error {
	return fault.Cannot(err, "%s %q as %s", verb, p.path, p.user.Name)
}

// Stat describes the place.
func (p Place) Stat(followLink bool) (file *coppicev1.FileInfo, err error) {
	err = p.do("look at", func() error {
		file, err = p.describe(p.path, followLink)
		return err
	})
	return file, err
}

// MakeDirectory makes the directory and its parents, unless it is there.
func (p Place) MakeDirectory() (file *coppicev1.FileInfo, created bool, err error) {
	err = p.do("make the directory", func() error {
		_, err := os.Stat(p.path)
		if err == nil {
			if file, err = p.describe(p.path, true); err == nil && file.GetType() != coppicev1.FileType_FILE_TYPE_DIRECTORY {
				return syscall.EEXIST
			}
			return err
		}
		if err := os.MkdirAll(p.path, 0o755); err != nil {
			return err
		}
		created = true
		file, err = p.describe(p.path, true)
		return err
	})
	return file, created, err
}

// Move renames the place, making the destination's parents.
func (p Place) Move(destination string) (file *coppicev1.FileInfo, err error) {
	to, err := p.at(destination)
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
		file, err = p.describe(to.path, false)
		return err
	})
	return file, fault.Cannot(err, "move %q to %q as %s", p.path, to.path, p.user.Name)
}

// Remove removes the place, if it is there.
func (p Place) Remove(recursive bool) error {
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

func (p Place) describe(name string, followLink bool) (*coppicev1.FileInfo, error) {
	stat := os.Lstat
	if followLink {
		stat = os.Stat
	}
	info, err := stat(name)
	if err != nil {
		return nil, err
	}
	return p.description(name, info), nil
}

func (p Place) description(name string, info fs.FileInfo) *coppicev1.FileInfo {
	raw := info.Sys().(*syscall.Stat_t)
	file := &coppicev1.FileInfo{
		Type: coppicev1.FileType_FILE_TYPE_OTHER, Size: uint64(info.Size()), Mode: raw.Mode & 0o7777,
		Owner: text(p.accounts.UserName(raw.Uid)), Group: text(p.accounts.GroupName(raw.Gid)), ModifyTime: timestamppb.New(info.ModTime()),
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
		target, _ := os.Readlink(name) // some in /proc can be seen but not read
		file.Type, file.LinkTarget = coppicev1.FileType_FILE_TYPE_SYMLINK, text(target)
	}
	return file
}

func text(name string) string { return strings.ToValidUTF8(name, "\uFFFD") }

// requireRegular keeps transfers from devices and pipes, which may never end.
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
