package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/google/renameio/v2"
)

// maxDigests limits the cache of files' digests.
const maxDigests = 4096

// guestStore keeps each build of the guest daemon once, by digest. Sandboxes and
// checkpoints hold hard links, so they share its page cache, and the link count
// says whether it is still needed.
type guestStore struct {
	dir string

	mu      sync.Mutex
	digests map[fileVersion]string
}

// link makes target a link to the stored copy of source.
func (g *guestStore) link(source, target string) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	digest, err := g.digest(source)
	if err != nil {
		return fmt.Errorf("read the guest daemon: %w", err)
	}
	stored := filepath.Join(g.dir, digest)
	if _, err := os.Stat(stored); errors.Is(err, fs.ErrNotExist) {
		if err := errors.Join(g.prune(), g.add(source, stored)); err != nil {
			return fmt.Errorf("store the guest daemon: %w", err)
		}
	}
	return os.Link(stored, target)
}

// same reports whether two files are the same build.
func (g *guestStore) same(a, b string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	first, errA := g.digest(a)
	second, errB := g.digest(b)
	return errA == nil && errB == nil && first == second
}

func (g *guestStore) digest(path string) (string, error) {
	version, err := versionOf(path)
	if err != nil {
		return "", err
	}
	if digest, known := g.digests[version]; known {
		return digest, nil
	}
	digest, err := digestFiles(path)
	if err != nil {
		return "", err
	}
	if g.digests == nil || len(g.digests) == maxDigests {
		g.digests = map[fileVersion]string{}
	}
	g.digests[version] = digest
	return digest, nil
}

func (g *guestStore) add(source, stored string) error {
	temp, err := renameio.NewPendingFile(stored, renameio.WithTempDir(g.dir), renameio.WithStaticPermissions(0o555))
	if err != nil {
		return err
	}
	defer func() { _ = temp.Cleanup() }()
	if err := copyFile(temp.File, source); err != nil {
		return err
	}
	return temp.CloseAtomicallyReplace()
}

// prune removes the builds that nothing links to.
func (g *guestStore) prune() error {
	entries, err := os.ReadDir(g.dir)
	for _, entry := range entries {
		if info, statErr := entry.Info(); statErr == nil && info.Sys().(*syscall.Stat_t).Nlink == 1 {
			err = errors.Join(err, os.Remove(filepath.Join(g.dir, entry.Name())))
		}
	}
	return err
}
