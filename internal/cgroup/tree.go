// Package cgroup confines sandboxes with control groups, on hosts with version 1,
// version 2 or both. All its state is the kernel's, so it survives a restart.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
)

const mountRoot = "/sys/fs/cgroup"

// controllers are the ones that Limits needs.
var controllers = []string{"cpu", "memory", "pids"}

// hierarchy is a tree's directory in one mounted hierarchy.
type hierarchy struct {
	dir     string
	unified bool
	// cpuacct is the controller that counts processor time in version 1.
	cpuacct bool
	// controllers are those of the needed ones that this hierarchy has.
	controllers []string
}

// Tree is a parent group directly under the root of each hierarchy. That includes
// those with no controller: systemd ends a service by its group there, and
// sandboxes must not be in it.
type Tree struct {
	hierarchies []hierarchy
}

// Open returns the tree of that name, and makes it if it is missing.
func Open(name string) (*Tree, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(mountRoot))
	if err != nil {
		return nil, err
	}
	return open(name, mounts)
}

func open(name string, mounts []*mountinfo.Info) (*Tree, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	tree := &Tree{}
	missing := slices.Clone(controllers)
	for _, mount := range mounts {
		found := hierarchy{dir: filepath.Join(mount.Mountpoint, name), unified: mount.FSType == "cgroup2"}
		offered := strings.Split(mount.VFSOptions, ",")
		if found.unified {
			listed, err := os.ReadFile(filepath.Join(mount.Mountpoint, "cgroup.controllers"))
			if err != nil {
				return nil, err
			}
			offered = strings.Fields(string(listed))
		}
		for _, controller := range controllers {
			if slices.Contains(offered, controller) {
				found.controllers = append(found.controllers, controller)
			}
		}
		found.cpuacct = slices.Contains(offered, "cpuacct")
		// Sandboxes keep whatever processors the operator has pinned the node to.
		pins := slices.Contains(offered, "cpuset")
		if found.unified || (mount.FSType == "cgroup" && !pins) {
			tree.hierarchies = append(tree.hierarchies, found)
			missing = slices.DeleteFunc(missing, found.has)
		}
	}
	if len(missing) > 0 {
		return nil, fmt.Errorf("no control group under %s offers %s: enable that in the kernel, or delegate it to this container", mountRoot, strings.Join(missing, ", "))
	}
	for _, h := range tree.hierarchies {
		if err := h.prepare(); err != nil {
			return nil, fmt.Errorf("make the control group %s, which takes root and a writable %s: %w", name, mountRoot, err)
		}
	}
	return tree, nil
}

func (h hierarchy) has(controller string) bool {
	return slices.Contains(h.controllers, controller)
}

func (h hierarchy) prepare() error {
	if err := os.MkdirAll(h.dir, 0o755); err != nil {
		return err
	}
	if !h.unified || len(h.controllers) == 0 {
		return nil
	}
	for _, dir := range []string{filepath.Dir(h.dir), h.dir} {
		if err := write(dir, "cgroup.subtree_control", "+"+strings.Join(h.controllers, " +")); err != nil {
			return fmt.Errorf("%w (in a container, first move every process out of the root group)", err)
		}
	}
	return nil
}

// Create makes a group, or sets the limits of one that exists.
func (t *Tree) Create(id string, limits Limits) (*Group, error) {
	if err := checkName(id); err != nil {
		return nil, err
	}
	if limits.CPUs == 0 || limits.MemoryBytes == 0 || limits.Processes == 0 {
		return nil, fmt.Errorf("control group %s: every limit must be above zero, but they are %+v", id, limits)
	}
	for _, h := range t.hierarchies {
		dir := filepath.Join(h.dir, id)
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return nil, err
		}
		if err := limits.apply(h, dir); err != nil {
			return nil, err
		}
	}
	return t.Group(id), nil
}

// Group returns the group with that id, which need not exist.
func (t *Tree) Group(id string) *Group {
	group := &Group{}
	if checkName(id) != nil {
		// No such group can exist, and its path might be that of another.
		return group
	}
	for _, h := range t.hierarchies {
		h.dir = filepath.Join(h.dir, id)
		group.hierarchies = append(group.hierarchies, h)
	}
	return group
}

// List returns the sorted ids of the tree's groups, half-made ones too.
func (t *Tree) List() ([]string, error) {
	var ids []string
	for _, h := range t.hierarchies {
		entries, err := os.ReadDir(h.dir)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for _, entry := range entries {
			if entry.IsDir() {
				ids = append(ids, entry.Name())
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

// Remove removes a tree that has no groups. It can be repeated.
func (t *Tree) Remove() error {
	ids, err := t.List()
	if err != nil {
		return err
	}
	if len(ids) > 0 {
		return fmt.Errorf("%d control groups are still in use, such as %s", len(ids), ids[0])
	}
	for _, h := range t.hierarchies {
		if err := os.Remove(h.dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func checkName(name string) error {
	if name == "" || name == "." || name == ".." || strings.Contains(name, "/") {
		return fmt.Errorf("%q cannot name a control group: use one element of a path", name)
	}
	return nil
}
