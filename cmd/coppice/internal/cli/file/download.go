package file

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/term"

	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/command"
	"github.com/coppice/coppice/cmd/coppice/internal/cli/internal/output"
	"github.com/coppice/coppice/internal/filewrite"
)

// tempPrefix begins the name of a download that is not complete yet.
const tempPrefix = ".coppice-cp-"

func (cp *copier) download(ctx context.Context) error {
	source, err := cp.statSource(ctx)
	if err != nil {
		return err
	}
	directory := isDirectory(source)
	if cp.to.path == standardStream {
		if term.IsTerminal(int(os.Stdout.Fd())) {
			cp.progress.Stop()
		}
		cp.options.Archive = directory
		return cp.downloadTo(ctx, os.Stdout)
	}

	if info, err := os.Stat(cp.to.path); err == nil && !directory && info.Mode()&(fs.ModeNamedPipe|fs.ModeCharDevice) != 0 {
		return cp.downloadToDevice(ctx)
	}
	target, err := cp.localTarget(directory)
	if err != nil {
		return err
	}
	ctx, stop := command.Interruptible(ctx) // So that a partial download is cleaned up.
	defer stop()
	if directory {
		err = cp.downloadDirectory(ctx, target, permissions(source))
	} else {
		err = cp.downloadFile(ctx, target, permissions(source))
	}
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	return nil
}

// localTarget is the path that the copy will have on this machine. Any link may have come from a
// guest, so a link is followed only if the user named it and it leads to a directory.
func (cp *copier) localTarget(directory bool) (string, error) {
	path := cp.to.path
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		if !filepath.IsLocal(cp.from.name()) { // On Windows, such as NUL, a:b or ..\a.
			return "", fmt.Errorf("%q is not a valid file name on this system: give the copy another name", cp.from.name())
		}
		dir, err := filepath.EvalSymlinks(path)
		return filepath.Join(dir, cp.from.name()), err
	}
	if directory {
		path = strings.TrimRight(filepath.ToSlash(path), "/")
	}
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is a link or a special file: remove it or choose another name", path)
	}
	if _, err := os.Stat(filepath.Dir(path)); err != nil {
		return "", fmt.Errorf("%w: make that directory first", err)
	}
	return path, nil
}

func (cp *copier) downloadTo(ctx context.Context, w io.Writer) error {
	return cp.client.Download(ctx, cp.from.session, cp.from.path, w, cp.options)
}

// downloadToDevice writes to a pipe or a device such as /dev/null, which must not be replaced.
func (cp *copier) downloadToDevice(ctx context.Context) error {
	device, err := os.OpenFile(cp.to.path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return cmp.Or(cp.downloadTo(ctx, device), device.Close())
}

// downloadFile writes to a temporary file, so that the target is replaced only by a complete
// copy.
func (cp *copier) downloadFile(ctx context.Context, target string, mode fs.FileMode) error {
	if existing, err := os.Lstat(target); err == nil && existing.IsDir() {
		return errFileOverDirectory(target)
	}
	file, err := os.CreateTemp(filepath.Dir(target), tempPrefix)
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	if err = filewrite.Fill(file, func(w io.Writer) error { return cp.downloadTo(ctx, w) }); err == nil {
		err = cmp.Or(file.Chmod(mode), file.Sync())
	}
	if err := cmp.Or(err, file.Close()); err != nil {
		return err
	}
	return replace(file.Name(), target, filewrite.Overwritten{})
}

// downloadDirectory touches the target only once everything has arrived.
func (cp *copier) downloadDirectory(ctx context.Context, target string, mode fs.FileMode) error {
	parent := filepath.Dir(target)
	existing, _ := os.Lstat(target)
	if existing != nil && !existing.IsDir() {
		return errDirectoryOverFile(target)
	} else if existing != nil {
		parent = target // The target's own parent may be read-only, or on another filesystem.
	}
	staging, err := os.MkdirTemp(parent, tempPrefix)
	if err != nil {
		return err
	}
	defer removeTree(staging)
	tree := filepath.Join(staging, "tree")
	if err := cp.client.DownloadDirectory(ctx, cp.from.session, cp.from.path, tree, cp.options); err != nil {
		return err
	}
	if err := os.Chmod(tree, mode); err != nil {
		return err
	}
	return merge(tree, target, filewrite.Overwritten{})
}

// merge moves the tree at from to the path to. It merges the directories that exist in both, and
// follows no links.
func merge(from, to string, done filewrite.Overwritten) error {
	source, err := os.Lstat(from)
	if err != nil {
		return err
	}
	existing, _ := os.Lstat(to)
	switch {
	case !source.IsDir() && existing != nil && existing.IsDir():
		return errFileOverDirectory(to)
	case !source.IsDir():
		return replace(from, to, done)
	case existing != nil && !existing.IsDir():
		return errDirectoryOverFile(to)
	}
	// Only a writable directory can be moved or emptied.
	if err := os.Chmod(from, 0o700); err != nil {
		return err
	}
	if existing == nil {
		if err := os.Rename(from, to); err != nil {
			return err
		}
		return os.Chmod(to, source.Mode().Perm())
	}
	entries, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := merge(filepath.Join(from, entry.Name()), filepath.Join(to, entry.Name()), done); err != nil {
			return err
		}
	}
	return nil
}

// removeTree removes a tree, including its read-only directories.
func removeTree(dir string) {
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			return os.Chmod(path, 0o700)
		}
		return err
	})
	if err := os.RemoveAll(dir); err != nil {
		output.Warn("%v", err)
	}
}

func errFileOverDirectory(path string) error {
	return fmt.Errorf("%s is a directory, so a file cannot be copied onto it: remove it or choose another name", path)
}

// replace puts a file or link in the place of whatever has the name to, without following a link.
func replace(from, to string, done filewrite.Overwritten) error {
	existing, err := os.Lstat(to)
	source, sourceErr := os.Lstat(from)
	if err != nil || sourceErr != nil || !existing.Mode().IsRegular() || !source.Mode().IsRegular() {
		return os.Rename(from, to)
	}
	// A rename would lose the other names, or the owner.
	if sameOwner := filewrite.SameOwner(existing, source); (filewrite.HasOtherNames(existing) || !sameOwner) && done.Add(existing) {
		target, err := os.OpenFile(to, os.O_RDWR, 0)
		if err != nil && !sameOwner {
			return err
		}
		defer target.Close()
		if err == nil && !filewrite.IsProgram(target) {
			return overwrite(target, from, source)
		}
	}
	if err := os.Chmod(from, existing.Mode().Perm()); err != nil {
		return err
	}
	if runtime.GOOS == "windows" {
		_ = os.Chmod(to, 0o600) // Windows refuses to replace a read-only file.
	}
	return os.Rename(from, to)
}

func overwrite(target *os.File, from string, source fs.FileInfo) error {
	staged, err := os.Open(from)
	if err != nil {
		return err
	}
	defer staged.Close()
	if err := filewrite.CheckRoom(target, staged); err != nil {
		return &fs.PathError{Op: "write", Path: target.Name(), Err: err}
	}
	if err := filewrite.Overwrite(target, staged); err != nil {
		return err
	}
	_ = os.Chtimes(target.Name(), source.ModTime(), source.ModTime()) // This fails for another user's file.
	return nil
}
