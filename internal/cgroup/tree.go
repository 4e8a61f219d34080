// Package cgroup confines sandboxes with control groups, on hosts with version 1,
// version 2 or both. All its state is in the kernel, so it survives a restart.
//
// containerd/cgroups sets the limits and reads the memory counters. It manages either
// version but not both at once, so this package finds the hierarchies and removes groups.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/moby/sys/mountinfo"
)

const mountRoot = "/sys/fs/cgroup"

// controllers are the ones that Limits needs.
var controllers = []string{"cpu", "memory", "pids"}

// hierarchy is the directory of a tree or a group in one mounted hierarchy.
type hierarchy struct {
	dir     string
	unified bool
	// cpuacct is true if the hierarchy has the version 1 controller that counts CPU time.
	cpuacct bool
	// controllers lists the required controllers that this hierarchy has.
	controllers []string
}

// Tree is a parent group directly under the root of each hierarchy. That includes hierarchies
// without controllers, because systemd stops a service by killing its group in one of those,
// and sandboxes must outlive the service.
type Tree struct {
	hierarchies []hierarchy

	mu          sync.Mutex
	cpuCounters map[string]cpuCounter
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
	tree := &Tree{cpuCounters: map[string]cpuCounter{}}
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
		isCpuset := slices.Contains(offered, "cpuset")
		if found.unified || (mount.FSType == "cgroup" && !isCpuset) {
			tree.hierarchies = append(tree.hierarchies, found)
			missing = slices.DeleteFunc(missing, found.has)
		}
	}
	if len(missing) > 0 {
		return nil, fmt.Errorf("no control group under %s offers %s: enable that in the kernel, or delegate it to this container", mountRoot, strings.Join(missing, ", "))
	}
	for _, h := range tree.hierarchies {
		if err := h.prepare(); err != nil {
			return nil, fmt.Errorf("make the control group %s, which needs root and a writable %s: %w", name, mountRoot, err)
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
		if err := os.WriteFile(filepath.Join(dir, "cgroup.subtree_control"), []byte("+"+strings.Join(h.controllers, " +")), 0); err != nil {
			return fmt.Errorf("%w (in a container, first move every process out of the root group)", err)
		}
	}
	return nil
}

// List returns the sorted ids of the tree's groups, including partly created ones.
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

// RemoveTree removes a tree that has no groups. It can be repeated.
func (t *Tree) RemoveTree() error {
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
