// Package scratch owns what outlives a self-test's namespaces: its files and its control groups.
// The files name the groups, so a later run can remove both after a kill.
package scratch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/internal/cgroup"
)

const (
	filesName    = "self-test-files"
	cgroupPrefix = "coppice-self-test-"
)

// Dir is a directory that one self-test has to itself.
type Dir struct {
	path string
	lock *flock.Flock
}

// Claim makes and locks the directory, and removes what an earlier run left in it.
func Claim(path string) (*Dir, error) {
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("%w: the self-test works beside the data directory, so pass another --data-dir", err)
	}
	if !isOurs(path) {
		return nil, fmt.Errorf("%s is in the way, and no self-test made it: move it, or pass another --data-dir", path)
	}
	d := &Dir{path: path, lock: flock.New(path, flock.SetFlag(os.O_RDONLY))}
	if locked, err := d.lock.TryLock(); err != nil {
		return nil, err
	} else if !locked {
		return nil, fmt.Errorf("another self-test is running in %s", path)
	}
	err := d.clear()
	if err == nil {
		err = os.Mkdir(d.Files(), 0o755)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("prepare %s: %w", path, err), d.lock.Close())
	}
	return d, nil
}

// isOurs reports whether path is as Claim makes it. The files in it say which control groups to
// kill, so nobody else may have been able to write them.
func isOurs(path string) bool {
	var stat unix.Stat_t
	if unix.Lstat(path, &stat) != nil || stat.Mode&^unix.S_ISGID != unix.S_IFDIR|0o700 || int(stat.Uid) != os.Geteuid() {
		return false
	}
	entries, err := os.ReadDir(path)
	return err == nil && (len(entries) == 0 || len(entries) == 1 && entries[0].Name() == filesName)
}

// Files is the directory that the checks get as their temporary one.
func (d *Dir) Files() string { return filepath.Join(d.path, filesName) }

// NewCgroupName returns the name for a control group that will be removed with the directory. It is
// for the checks, whose temporary directory is Files.
func NewCgroupName() (string, error) {
	marker, err := os.MkdirTemp("", cgroupPrefix)
	return filepath.Base(marker), err
}

// Remove removes the directory and the control groups.
func (d *Dir) Remove() error {
	defer d.lock.Close()
	if err := d.clear(); err != nil {
		return err
	}
	return os.Remove(d.path)
}

func (d *Dir) clear() error {
	names, err := d.cgroups()
	for _, name := range names {
		err = errors.Join(err, removeCgroup(name))
	}
	if err != nil {
		return err
	}
	return os.RemoveAll(d.Files())
}

// cgroups lists the groups from NewCgroupName, and those of the stacks in the directory.
func (d *Dir) cgroups() (names []string, _ error) {
	// The patterns are constant and valid.
	names, _ = fs.Glob(os.DirFS(d.Files()), cgroupPrefix+"*")
	stacks, _ := fs.Glob(os.DirFS(d.Files()), "*/data/run/config.yaml")
	for _, file := range stacks {
		// Not config.Load: its default names a group that may be a real node's, and the file may
		// be from another version.
		var conf struct{ Node struct{ Cgroup string } }
		text, err := os.ReadFile(filepath.Join(d.Files(), file))
		if err := errors.Join(err, yaml.Unmarshal(text, &conf)); err != nil {
			return nil, err
		}
		if conf.Node.Cgroup != "" {
			names = append(names, conf.Node.Cgroup)
		}
	}
	return names, nil
}

func removeCgroup(name string) error {
	tree, err := cgroup.Open(name)
	if err != nil {
		return err
	}
	ids, err := tree.List()
	for _, id := range ids {
		err = errors.Join(err, tree.Remove(id))
	}
	return errors.Join(err, tree.RemoveTree())
}
