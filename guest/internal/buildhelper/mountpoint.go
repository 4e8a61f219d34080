package buildhelper

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"
)

// maxLinks is how many links Linux follows in one path.
const maxLinks = 40

// mountPoint is where something is mounted. Its paths hold no symbolic link.
type mountPoint struct {
	Path string
	// Created lists what was created for it, parents first.
	Created []string
	links   int
}

// prepare finds or creates a directory or a file to mount on.
func (p *mountPoint) prepare(target string, directory bool) (err error) {
	if p.Path, err = p.ensure(target, directory); err == nil && p.Path == "/" {
		return errors.New("it leads to the root directory")
	}
	return err
}

// ensure returns a path without its links. It creates what is missing, also where a link points.
func (p *mountPoint) ensure(name string, directory bool) (string, error) {
	info, err := os.Stat(name)
	switch {
	case err == nil && info.IsDir() && !directory:
		return "", fmt.Errorf("%q is a directory, and a file is to be mounted", name)
	case err == nil && !info.IsDir() && directory:
		return "", fmt.Errorf("%q is not a directory", name)
	case err == nil:
		return filepath.EvalSymlinks(name)
	case !errors.Is(err, fs.ErrNotExist):
		return "", err
	}
	parent, err := p.ensure(path.Dir(name), true)
	if err != nil {
		return "", err
	}
	name = path.Join(parent, path.Base(name))
	if target, err := os.Readlink(name); err == nil {
		if p.links++; p.links > maxLinks {
			return "", fmt.Errorf("%q leads through more than %d links", name, maxLinks)
		} else if !path.IsAbs(target) {
			target = path.Join(parent, target)
		}
		return p.ensure(path.Clean(target), directory)
	}
	p.Created = append(p.Created, name)
	return name, keepingParentTime(name, func() error {
		if directory {
			return os.Mkdir(name, 0o755)
		}
		return os.WriteFile(name, nil, 0o644)
	})
}

// remove removes what was created, except for directories in which the step has put files.
func (p *mountPoint) remove() {
	for _, name := range slices.Backward(p.Created) {
		_ = keepingParentTime(name, func() error { return os.Remove(name) })
	}
}

func keepingParentTime(name string, change func() error) error {
	parent, err := os.Stat(path.Dir(name))
	if err != nil {
		return err
	}
	if err := change(); err != nil {
		return err
	}
	return os.Chtimes(path.Dir(name), time.Time{}, parent.ModTime())
}
