// Package saveable prepares a gVisor sandbox for a checkpoint. gVisor saves some states without an
// error but restores them incorrectly, and only the guest can detect those states.
package saveable

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/guest/internal/machine"
)

// maxSiblings is how many entries of a directory are searched for a file's other name.
const maxSiblings = 10_000

// Checker finds states that would corrupt a checkpoint. The zero value is ready to use.
type Checker struct {
	mu sync.Mutex
	// links maps each inode that is being written through a deleted name to an open descriptor of
	// one of its other names.
	links map[uint64]int
	// bridges are those that the last checkpoint had.
	bridges []bridge
}

// Obstacle returns why a checkpoint taken now would not restore correctly, or "" if it would. It
// always returns "" in a virtual machine.
func (c *Checker) Obstacle(ctx context.Context) string {
	if !machine.IsGVisor() {
		return ""
	}
	root, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(root)
	_, disk := process(os.Getpid()).describe(strconv.Itoa(root))

	c.mu.Lock()
	defer c.mu.Unlock()
	for _, fd := range c.links {
		_ = unix.Close(fd)
	}
	c.links, c.bridges = map[uint64]int{}, listBridges()

	network, _ := os.Readlink("/proc/self/ns/net")
	pids, _ := machine.Processes()
	for _, pid := range pids {
		if obstacle := c.check(ctx, process(pid), disk, network); obstacle != "" {
			name, _ := os.ReadFile(process(pid).path("comm"))
			return fmt.Sprintf("gVisor cannot save %s: end process %d (%q), which has it open", obstacle, pid, strings.TrimSpace(string(name)))
		}
	}
	return ""
}

// process is a process id. The process may end at any time, so errors are ignored.
type process int

func (p process) path(names ...string) string {
	return fmt.Sprintf("/proc/%d/%s", p, path.Join(names...))
}

func (c *Checker) check(ctx context.Context, p process, disk int, mainNetwork string) string {
	network, err := os.Readlink(p.path("ns", "net"))
	ownNetwork := err == nil && network != mainNetwork
	for _, fd := range names(p.path("fd"), -1) {
		if ctx.Err() != nil {
			break
		}
		target, _ := os.Readlink(p.path("fd", fd))
		if name, deleted := strings.CutSuffix(target, " (deleted)"); deleted {
			if obstacle := c.checkDeleted(p, fd, name, disk); obstacle != "" {
				return obstacle
			}
		}
		// A checkpoint freezes such a socket permanently, and a restore may hang.
		if ownNetwork && strings.HasPrefix(target, "socket:") && p.isIPSocket(fd) {
			return "a TCP or UDP socket in a network namespace of its own"
		}
	}
	return ""
}

func (c *Checker) checkDeleted(p process, fd, name string, disk int) string {
	var file unix.Stat_t
	flags, mount := p.describe(fd)
	if mount != disk || unix.Stat(p.path("fd", fd), &file) != nil {
		return ""
	}
	switch file.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return ""
	case unix.S_IFREG:
		if flags&unix.O_ACCMODE == unix.O_RDONLY || !p.stillLinked(fd) || c.holdLink(path.Dir(name), file.Dev, file.Ino) {
			return ""
		}
		return fmt.Sprintf("the deleted file %.200q, which is open for writing and has a hard link in another directory", name)
	case unix.S_IFIFO:
		return fmt.Sprintf("the deleted named pipe %.200q (one in /dev/shm can be saved)", name)
	default:
		return fmt.Sprintf("the deleted socket, symbolic link or device %.200q", name)
	}
}

// holdLink opens a name in dir that refers to the inode. gVisor restores a deleted file as a copy,
// so its other names would miss later writes, unless one of them is open too.
func (c *Checker) holdLink(dir string, device, inode uint64) bool {
	if _, held := c.links[inode]; held {
		return true
	}
	for _, name := range names(dir, maxSiblings) {
		fd, err := unix.Open(path.Join(dir, name), unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			continue
		}
		var file unix.Stat_t
		if unix.Fstat(fd, &file) == nil && file.Dev == device && file.Ino == inode {
			c.links[inode] = fd
			return true
		}
		_ = unix.Close(fd)
	}
	return false
}

// describe returns the flags that a descriptor was opened with, and the id of its mount.
func (p process) describe(fd string) (flags, mount int) {
	info, _ := os.ReadFile(p.path("fdinfo", fd))
	_, rest, _ := strings.Cut(string(info), "flags:")
	_, _ = fmt.Sscanf(rest, "%o\nmnt_id: %d", &flags, &mount)
	return flags, mount
}

// stillLinked reports whether a deleted file has another name. gVisor reports a link count of 1
// either way, but linking succeeds only if the file still has a name.
func (p process) stillLinked(fd string) bool {
	probe := "/.coppice-" + rand.Text()
	if unix.Linkat(unix.AT_FDCWD, p.path("fd", fd), unix.AT_FDCWD, probe, unix.AT_SYMLINK_FOLLOW) != nil {
		return false
	}
	_ = unix.Unlink(probe)
	return true
}

func (p process) isIPSocket(fd string) bool {
	number, _ := strconv.Atoi(fd)
	pidfd, err := unix.PidfdOpen(int(p), 0)
	if err != nil {
		return false
	}
	defer unix.Close(pidfd)
	socket, err := unix.PidfdGetfd(pidfd, number, 0)
	if err != nil {
		return false
	}
	defer unix.Close(socket)
	domain, _ := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_DOMAIN)
	return slices.Contains([]int{unix.AF_INET, unix.AF_INET6}, domain)
}

// names returns up to limit names in a directory, or all if limit is negative.
func names(dir string, limit int) []string {
	// O_DIRECTORY stops the open from blocking if dir has been replaced by a named pipe.
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	found, _ := file.Readdirnames(limit)
	return found
}
