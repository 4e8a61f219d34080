// Package runtimes keeps the builds of gVisor or Firecracker that sandboxes run on, so that
// installing a new build does not affect existing sandboxes. A full snapshot holds a reflink of
// its own build, so this directory needs only the builds that are installed or running:
//
//	DIGEST/programs/   a build's files, as the driver names them
//	DIGEST/image/      links to them, laid out as in a snapshot
//	DIGEST.installed   an empty file for each build that this host ever had installed
//
// Only root writes here.
package runtimes

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/compat"
	"github.com/coppice/coppice/internal/config"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

const programsDir, imageDir, installedSuffix = "programs", "image", ".installed"

// Store holds a node's runtime builds. A driver that names no files has the empty digest.
type Store struct {
	// Installed is the digest of the build that new sandboxes get.
	Installed string
	// Policy says which builds the node will run. It is nil if the driver names no files.
	Policy *nodev1.Runtimes

	dir string

	mu sync.Mutex
	// refCounts counts the sandboxes on each build other than the installed one.
	refCounts map[string]int
}

// Open keeps a copy of the installed build in dir.
func Open(dir string, installed *isolationv1.Runtime, settings config.Runtimes) (*Store, error) {
	s := &Store{dir: dir, refCounts: map[string]int{}}
	if len(installed.GetFiles()) == 0 {
		return s, nil
	}
	if err := s.addInstalled(installed.GetFiles(), settings.Banned); err != nil {
		return nil, fmt.Errorf("keep the installed runtime build: %w", err)
	}
	entries, err := os.ReadDir(dir)
	s.Policy = &nodev1.Runtimes{
		Trusted: slices.Clone(settings.Trusted), TrustsAll: settings.TrustAll, Banned: settings.Banned, Processor: installed.GetProcessor(),
	}
	for _, entry := range entries {
		if digest, marked := strings.CutSuffix(entry.Name(), installedSuffix); marked {
			s.Policy.Trusted = append(s.Policy.Trusted, digest)
		}
	}
	return s, err
}

func (s *Store) addInstalled(paths map[string]string, banned []string) (err error) {
	var mount unix.Statfs_t
	if unix.Statfs(s.dir, &mount) == nil && mount.Flags&unix.ST_NOEXEC != 0 {
		return errors.New("node.volume_dir is mounted with noexec, and sandboxes run from a copy there")
	}
	files := installedFiles(paths)
	if s.Installed, err = files.digest(); err != nil {
		return err
	}
	if slices.Contains(banned, s.Installed) {
		return fmt.Errorf("it is %s, which is listed in node.runtimes.banned: install another", s.Installed)
	}
	if err := s.add(s.Installed, files); err != nil {
		return err
	}
	mark := filepath.Join(s.dir, s.Installed+installedSuffix)
	// Do not rewrite the marker, so that the node can start on a full disk.
	if _, err := os.Stat(mark); err == nil {
		return nil
	}
	return errors.Join(os.WriteFile(mark, nil, 0o600), volume.Sync(s.dir))
}

// Programs is the directory to run a build from.
func (s *Store) Programs(digest string) string {
	if digest == "" {
		return ""
	}
	return filepath.Join(s.dir, digest, programsDir)
}

// Image returns an image that holds only a build.
func (s *Store) Image(digest string) volume.Image {
	return volume.Image(filepath.Join(s.dir, digest, imageDir))
}

// Acquire makes a build available for a new sandbox, until release is called. If the node
// does not have the build, it is copied from the snapshot.
func (s *Store) Acquire(digest string, snapshot volume.Image) (release func(), err error) {
	if digest == s.Installed {
		return func() {}, nil
	}
	if err := compat.CheckRuntime(digest, s.Policy); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refCounts[digest] == 0 {
		err = s.addFrom(digest, snapshot)
	}
	if errors.Is(err, errDigestMismatch) || errors.Is(err, fs.ErrNotExist) {
		err = status.Errorf(codes.DataLoss, "the snapshot's runtime build is damaged, and was not run (%v): boot from its disk alone with --disk-only", err)
	}
	if err != nil {
		return nil, err
	}
	return s.retainLocked(digest), nil
}

// Retain keeps the build of an adopted sandbox, until release is called.
func (s *Store) Retain(digest string) (release func()) {
	if digest == s.Installed {
		return func() {}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.retainLocked(digest)
}

func (s *Store) retainLocked(digest string) (release func()) {
	s.refCounts[digest]++
	return sync.OnceFunc(func() {
		s.mu.Lock()
		if s.refCounts[digest]--; s.refCounts[digest] == 0 {
			delete(s.refCounts, digest)
		}
		s.mu.Unlock()
		s.Prune()
	})
}

// Prune removes the builds that are neither installed nor in use.
func (s *Store) Prune() {
	s.mu.Lock()
	defer s.mu.Unlock()
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		if name := entry.Name(); entry.IsDir() && name != s.Installed && s.refCounts[name] == 0 {
			// Rename first, so that a partly removed build is never mistaken for a complete one.
			trash := filepath.Join(s.dir, name+".old")
			err = errors.Join(err, os.Rename(filepath.Join(s.dir, name), trash), os.RemoveAll(trash))
		}
	}
	if err != nil {
		slog.Warn("could not remove a runtime build", "error", err)
	}
}
