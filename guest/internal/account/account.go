// Package account looks up the guest's users, and runs code with their permissions.
package account

import (
	"cmp"
	"io"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/user"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/guest/internal/fault"
)

// maxDatabase is how much of /etc/passwd or /etc/group is read.
const maxDatabase = 4 << 20

// User is an account that commands and file operations run as. The record of an unfinished upload
// stores it as JSON, so its fields keep their names.
type User struct {
	// Privileged makes Do keep root's capabilities.
	Privileged bool

	Name, Home, Shell string
	UID, GID          uint32
	Groups            []uint32
}

// Database is a snapshot of the users and groups.
type Database struct {
	users  []user.User
	groups []user.Group
	// readErr is set if a file could not be read for lack of descriptors or memory.
	readErr error
}

func load(passwd, group string) Database {
	users, usersErr := parse(passwd, user.ParsePasswd)
	groups, groupsErr := parse(group, user.ParseGroup)
	users = slices.DeleteFunc(users, func(u user.User) bool { return !isID(u.Uid) || !isID(u.Gid) })
	groups = slices.DeleteFunc(groups, func(g user.Group) bool { return !isID(g.Gid) })
	return Database{
		users:   append(users, user.User{Name: "root", Home: "/root"}),
		groups:  append(groups, user.Group{Name: "root"}),
		readErr: cmp.Or(usersErr, groupsErr),
	}
}

// parse treats a missing or damaged file as having no more entries.
func parse[T any](path string, parser func(io.Reader) ([]T, error)) ([]T, error) {
	fd, err := syscall.Open(path, syscall.O_RDONLY|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	if fault.IsExhausted(err) {
		return nil, fault.Wrap(err, "read %s", path)
	}
	if err != nil {
		return nil, nil // Root must still be able to repair the session.
	}
	defer syscall.Close(fd)
	entries, _ := parser(io.LimitReader(descriptor(fd), maxDatabase))
	return entries, nil
}

// descriptor reads without blocking. An os.File would block if the path were a named pipe.
type descriptor int

func (d descriptor) Read(p []byte) (int, error) {
	n, err := syscall.Read(int(d), p)
	if err != nil {
		return 0, os.NewSyscallError("read", err)
	}
	if n == 0 {
		return 0, io.EOF
	}
	return n, nil
}

// Lookup finds "NAME" or "UID", with an optional ":GROUP" or ":GID". Empty is
// root. As in Docker, a uid needs no entry, and a group given replaces all others.
func (d Database) Lookup(spec string) (User, error) {
	name, group, _ := strings.Cut(spec, ":")
	name = cmp.Or(name, "0")
	if root := (name == "0" || name == "root") && group == ""; d.readErr != nil && !root {
		return User{}, d.readErr
	}
	uid, numeric := parseID(name)
	entry := user.User{Name: name, Uid: int(uid)}
	if i := slices.IndexFunc(d.users, func(u user.User) bool { return u.Name == name || numeric && u.Uid == int(uid) }); i >= 0 {
		entry = d.users[i]
	} else if !numeric {
		return User{}, status.Errorf(codes.InvalidArgument, "there is no user %q in the session: name one from its /etc/passwd, or a uid", name)
	}
	u := User{
		Name: entry.Name, Home: cmp.Or(entry.Home, "/"), Shell: cmp.Or(entry.Shell, "/bin/sh"),
		UID: uint32(entry.Uid), GID: uint32(entry.Gid),
	}
	if group != "" {
		gid, numeric := parseID(group)
		if i := slices.IndexFunc(d.groups, func(g user.Group) bool { return g.Name == group }); i >= 0 {
			gid = uint32(d.groups[i].Gid)
		} else if !numeric {
			return User{}, status.Errorf(codes.InvalidArgument, "there is no group %q in the session: name one from its /etc/group, or a gid", group)
		}
		u.GID, u.Groups = gid, []uint32{gid}
		return u, nil
	}
	u.Groups = []uint32{u.GID}
	for _, g := range d.groups {
		if slices.Contains(g.List, u.Name) && uint32(g.Gid) != u.GID {
			u.Groups = append(u.Groups, uint32(g.Gid))
		}
	}
	return u, nil
}

// isID rejects the largest id, which the kernel takes as "unchanged" and would leave the thread
// root.
func isID(id int) bool { return id >= 0 && id < math.MaxUint32 }

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil && isID(int(id))
}

// UserName returns a user's name, or the uid if it has none.
func (d Database) UserName(uid uint32) string {
	if i := slices.IndexFunc(d.users, func(u user.User) bool { return u.Uid == int(uid) }); i >= 0 {
		return d.users[i].Name
	}
	return strconv.Itoa(int(uid))
}

// GroupName returns a group's name, or the gid if it has none.
func (d Database) GroupName(gid uint32) string {
	if i := slices.IndexFunc(d.groups, func(g user.Group) bool { return g.Gid == int(gid) }); i >= 0 {
		return d.groups[i].Name
	}
	return strconv.Itoa(int(gid))
}
