package layers

import (
	"cmp"
	"strings"
	"syscall"

	"github.com/coppice/coppice/services/node/internal/ext4"
)

const (
	// maxLinks is the most symbolic links that Linux follows in one path.
	maxLinks = 40
	// maxDepth is that of the deepest directory that a path can name without a link.
	maxDepth = syscall.PathMax / 2
)

// entry is a name in a directory.
type entry struct {
	dir  *ext4.Inode
	name string
}

// directory finds a directory as a process whose root is the tree would. If create is set, it
// makes those that are missing, and counts all on the way as part of the current layer.
func (t *Tree) directory(name string, create bool) (*ext4.Inode, error) {
	dirs, links := []*ext4.Inode{t.disk.Root}, 0
	for name != "" {
		var part string
		part, name, _ = strings.Cut(name, "/")
		dir := dirs[len(dirs)-1]
		var err error
		switch next := dir.Entries[part]; {
		case part == "" || part == ".":
		case part == "..":
			dirs = dirs[:max(len(dirs)-1, 1)]
		case next != nil && next.IsSymlink():
			if links++; links > maxLinks {
				return nil, syscall.ELOOP
			}
			if name = next.Target + "/" + name; name[0] == '/' {
				dirs = dirs[:1]
			}
		case next == nil && !create:
			err = syscall.ENOENT
		case next != nil && !next.IsDir():
			err = syscall.ENOTDIR
		case len(dirs) > maxDepth:
			err = syscall.ENAMETOOLONG
		case next == nil:
			next = ext4.NewDirectory(0o755)
			dirs, err = append(dirs, next), cmp.Or(t.charge(entryBytes, 0), t.link(dir, part, next))
		default:
			if dirs = append(dirs, next); create && !t.fresh[entry{dir, part}] {
				t.fresh[entry{dir, strings.Clone(part)}] = true
			}
		}
		if err != nil {
			return nil, err
		}
	}
	return dirs[len(dirs)-1], nil
}

// link gives an inode a name, in place of whatever had it.
func (t *Tree) link(dir *ext4.Inode, name string, inode *ext4.Inode) error {
	name = strings.Clone(name) // The header that it is a part of may have a megabyte.
	dir.Entries[name], t.fresh[entry{dir, name}] = inode, true
	return t.charge(0, entryMemory+len(name))
}

// hideLowerLayers removes all under a directory that is not part of the current layer.
func (t *Tree) hideLowerLayers(dir *ext4.Inode) {
	// Once is enough, and spares a layer that is full of markers from taking quadratic time.
	done := entry{dir: dir} // No entry has an empty name.
	if t.fresh[done] {
		return
	}
	t.fresh[done] = true
	for name, inode := range dir.Entries {
		if !t.fresh[entry{dir, name}] {
			delete(dir.Entries, name)
		} else if inode.IsDir() {
			t.hideLowerLayers(inode)
		}
	}
}
