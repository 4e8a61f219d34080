package account

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// settleTime is well above any filesystem's resolution of time. A file that changed more recently
// could change again without getting another time.
const settleTime = 2 * time.Second

var system = cache{passwd: "/etc/passwd", group: "/etc/group", now: time.Now}

// Load returns what /etc/passwd and /etc/group hold now. Root always exists, even if they are
// damaged, so that a broken session can be repaired.
func Load() Database { return system.load() }

// cache parses the files again only when one of them has changed.
type cache struct {
	passwd, group string
	now           func() time.Time
	last          atomic.Pointer[parsed]
}

type parsed struct {
	Database
	passwd, group version
}

// version tells one content of a file from another. Unlike the time of modification, the time of
// change cannot be set.
type version struct {
	device, inode uint64
	size          int64
	changed       unix.Timespec
}

func (c *cache) load() Database {
	passwd, passwdSettled := c.versionOf(c.passwd)
	group, groupSettled := c.versionOf(c.group)
	if last := c.last.Load(); last != nil && last.passwd == passwd && last.group == group {
		return last.Database
	}
	d := load(c.passwd, c.group)
	if passwdSettled && groupSettled && d.readErr == nil {
		c.last.Store(&parsed{d, passwd, group})
	}
	return d
}

func (c *cache) versionOf(path string) (_ version, settled bool) {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return version{}, false
	}
	return version{stat.Dev, stat.Ino, stat.Size, stat.Ctim}, c.now().Sub(time.Unix(stat.Ctim.Unix())) > settleTime
}
