// Package baseimage builds the disk image of the built-in template "base", and the
// variants that add packages to it.
package baseimage

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
)

// CacheDir holds the built images, which all stacks on a host share.
const CacheDir = "/var/cache/coppice"

// The default user and working directory of commands in the image.
const (
	User    = "user"
	Workdir = "/home/user"
)

// Env is the default environment of commands in the image.
var Env = map[string]string{
	"LANG": "C.UTF-8",
	// pip installs a user's programs in the first directory.
	"PATH": "/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
}

//go:embed recipe.sh
var recipe string

// debianKeys are the public keys that sign Debian 12 and 13, from its package debian-archive-keyring.
// A host's own may be missing or too old.
//
//go:embed debian-keys.gpg
var debianKeys []byte

// Path returns the image's path in cacheDir. It changes whenever the recipe does.
func Path(cacheDir string) string {
	sum := sha256.Sum256([]byte(recipe))
	return filepath.Join(cacheDir, fmt.Sprintf("base-%x.ext4", sum[:6]))
}

// Find returns the image that came beside this program, or else the one that this host has built.
func Find() (path string, found bool) {
	self, _ := os.Executable() // Without it, the first place has no image.
	for _, dir := range []string{filepath.Dir(self), CacheDir} {
		if _, err := os.Stat(Path(dir)); err == nil && filepath.IsAbs(dir) {
			return Path(dir), true
		}
	}
	return "", false
}

// Ensure builds the image unless cacheDir has it, and returns its path. A build needs root,
// mmdebstrap and a Debian mirror, takes about a minute, and writes its output to log.
func Ensure(ctx context.Context, cacheDir string, log io.Writer) (string, error) {
	return Path(cacheDir), ensure(ctx, Path(cacheDir), log, func(string) ([]string, error) { return nil, nil })
}

// extraArgs returns more arguments for the recipe. It may put files in the scratch directory.
type extraArgs func(scratch string) ([]string, error)

// ensure runs the recipe unless path exists. A file lock lets one process build at a time.
func ensure(ctx context.Context, path string, log io.Writer, extra extraArgs) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	lock := flock.New(path + ".lock")
	if _, err := lock.TryLockContext(ctx, 200*time.Millisecond); err != nil {
		return err
	}
	defer lock.Close()
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := build(ctx, path, log, extra); err != nil {
		return fmt.Errorf("build %s: %w", filepath.Base(path), err)
	}
	return nil
}

func build(ctx context.Context, path string, log io.Writer, extra extraArgs) error {
	scratch := path + ".building"
	if err := os.RemoveAll(scratch); err != nil {
		return err
	}
	if err := os.Mkdir(scratch, 0o755); err != nil {
		return err
	}
	defer os.RemoveAll(scratch)

	args, err := extra(scratch)
	if err != nil {
		return err
	}
	image, keys := filepath.Join(scratch, "image"), filepath.Join(scratch, "keys.gpg")
	// apt reads them as a user of its own, whatever the umask is.
	if err := errors.Join(os.WriteFile(keys, debianKeys, 0o644), os.Chmod(keys, 0o644), os.Chmod(scratch, 0o755)); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", "umask 022\n"+recipe, "recipe.sh", filepath.Join(scratch, "tree"), image)
	cmd.Args = append(cmd.Args, args...)
	cmd.Env = append(os.Environ(), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin", "KEYS="+keys)
	cmd.Stdout, cmd.Stderr = log, log
	if err := runIsolated(cmd); err != nil {
		return err
	}
	return os.Rename(image, path)
}
