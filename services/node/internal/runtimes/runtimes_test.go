package runtimes

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/config"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	"github.com/coppice/coppice/services/node/internal/volume"
)

func installed(t *testing.T, content string) *isolationv1.Runtime {
	path := filepath.Join(t.TempDir(), "program")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return &isolationv1.Runtime{Files: map[string]string{"run": path, "bin/sidecar": path}}
}

func open(t *testing.T, dir, content string, settings config.Runtimes) *Store {
	s, err := Open(dir, installed(t, content), settings)
	require.NoError(t, err)
	s.Prune()
	return s
}

func snapshotOn(t *testing.T, s *Store) volume.Image {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(string(s.Image(s.Installed)))))
	return volume.Image(dir)
}

func TestOldBuildIsKeptWhileInUse(t *testing.T) {
	dir := t.TempDir()
	before := open(t, dir, "old", config.Runtimes{})
	old, snapshot := before.Installed, snapshotOn(t, before)
	s := open(t, dir, "new", config.Runtimes{})
	require.NoDirExists(t, s.Programs(old))

	first, err := s.Acquire(old, snapshot)
	require.NoError(t, err)
	second := s.Retain(old)
	first()
	first()
	content, err := os.ReadFile(filepath.Join(s.Programs(old), "bin", "sidecar"))
	require.NoError(t, err)
	assert.Equal(t, "old", string(content))
	second()
	assert.NoDirExists(t, s.Programs(old))
	assert.DirExists(t, s.Programs(s.Installed))
}

func TestNodeSettingsDecideWhichBuildsRun(t *testing.T) {
	elsewhere := open(t, t.TempDir(), "foreign", config.Runtimes{})
	foreign, snapshot := []string{elsewhere.Installed}, snapshotOn(t, elsewhere)
	for _, c := range []struct {
		settings config.Runtimes
		want     codes.Code
	}{
		{config.Runtimes{}, codes.FailedPrecondition},
		{config.Runtimes{Trusted: foreign}, codes.OK},
		{config.Runtimes{TrustAll: true}, codes.OK},
		{config.Runtimes{Trusted: foreign, TrustAll: true, Banned: foreign}, codes.FailedPrecondition},
	} {
		_, err := open(t, t.TempDir(), "own", c.settings).Acquire(foreign[0], snapshot)
		assert.Equal(t, c.want, status.Code(err), "%+v: %v", c.settings, err)
	}
	_, err := open(t, t.TempDir(), "own", config.Runtimes{TrustAll: true}).Acquire("../"+foreign[0], snapshot)
	assert.ErrorContains(t, err, "not a digest")
	_, err = Open(t.TempDir(), installed(t, "foreign"), config.Runtimes{Banned: foreign})
	assert.ErrorContains(t, err, "install another")
}

func TestADamagedBuildIsRefused(t *testing.T) {
	elsewhere := open(t, t.TempDir(), "foreign", config.Runtimes{})
	write := func(name string) func(string) error {
		return func(dir string) error { return os.WriteFile(filepath.Join(dir, name), []byte("other"), 0o600) }
	}
	for name, damage := range map[string]func(dir string) error{
		"changed":   write("bin%2Fsidecar"),
		"added":     write("more"),
		"misnamed":  write("..%2F..%2Fout"),
		"missing":   func(dir string) error { return os.Remove(filepath.Join(dir, "run")) },
		"all gone":  os.RemoveAll,
		"a pipe":    func(dir string) error { return syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o600) },
		"too large": func(dir string) error { return os.Truncate(filepath.Join(dir, "run"), maxBytes+1) },
		"too many": func(dir string) (err error) {
			for i := 0; i < maxFiles && err == nil; i++ {
				err = write(fmt.Sprint(i))(dir)
			}
			return err
		},
	} {
		dir, snapshot := t.TempDir(), snapshotOn(t, elsewhere)
		s := open(t, dir, "own", config.Runtimes{TrustAll: true})
		require.NoError(t, damage(snapshot.Runtime()))
		_, err := s.Acquire(elsewhere.Installed, snapshot)
		assert.Equal(t, codes.DataLoss, status.Code(err), "%s: %v", name, err)
		left, _ := filepath.Glob(filepath.Join(dir, "*"))
		assert.Len(t, left, 2, name)
	}
}
