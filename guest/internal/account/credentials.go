package account

import (
	"os"
	"path"
	"runtime"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Do runs f with the user's permissions. Goroutines that f starts do not have them.
func (u User) Do(f func() error) error {
	if u.UID == 0 && u.GID == 0 {
		return f()
	}
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread exits after f.
		err := u.setThreadCredentials()
		if err == nil {
			err = f()
		}
		done <- err
	}()
	return <-done
}

// AsRoot runs f with the daemon's own permissions, also from within Do.
func AsRoot(f func()) {
	var other sync.WaitGroup
	other.Go(f)
	other.Wait()
}

// setThreadCredentials uses raw system calls, because Go's wrappers change every thread. The real
// and saved ids stay root's, so the user cannot signal or trace the thread.
func (u User) setThreadCredentials() error {
	const unchanged = ^uintptr(0)
	groups := make([]int, len(u.Groups))
	for i, gid := range u.Groups {
		groups[i] = int(gid)
	}
	if err := unix.Setgroups(groups); err != nil {
		return os.NewSyscallError("setgroups", err)
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESGID, unchanged, uintptr(u.GID), unchanged); errno != 0 {
		return os.NewSyscallError("setresgid", errno)
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uintptr(u.UID), unchanged); errno != 0 {
		return os.NewSyscallError("setresuid", errno)
	}
	if !u.Privileged {
		return nil
	}
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return os.NewSyscallError("capget", err)
	}
	sets[0].Effective = sets[0].Permitted
	return os.NewSyscallError("capset", unix.Capset(&header, &sets[0]))
}

// Path makes name absolute and clean: "~" is the user's home, and a relative
// name starts from base.
func (u User) Path(base, name string) string {
	switch {
	case name == "~" || strings.HasPrefix(name, "~/"):
		return path.Join("/", u.Home, name[1:])
	case path.IsAbs(name):
		return path.Clean(name)
	default:
		return path.Join("/", base, name)
	}
}
