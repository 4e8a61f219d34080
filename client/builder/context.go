package builder

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/coppice/coppice/internal/archive"
	"github.com/coppice/coppice/internal/textfile"
)

// Context is a directory to copy from. Links that lead out of it are not followed.
type Context struct {
	root    *os.Root
	ignored *patternmatcher.PatternMatcher
}

// OpenContext opens a directory, without the files that its .dockerignore excludes.
func OpenContext(dir string) (*Context, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, fmt.Errorf("open the build's context: %w", err)
	}
	c := &Context{root: root}
	text, err := root.ReadFile(".dockerignore")
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		c.ignored, err = parseIgnored(text)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("read .dockerignore: %w", err), root.Close())
	}
	return c, nil
}

func parseIgnored(text []byte) (*patternmatcher.PatternMatcher, error) {
	patterns, err := ignorefile.ReadAll(bytes.NewReader(textfile.Decode(text)))
	if err != nil {
		return nil, err
	}
	return compile(patterns...)
}

// IgnoreFor replaces the context's .dockerignore with that of a Dockerfile, if one lies beside it.
func (c *Context) IgnoreFor(dockerfile string) error {
	name := dockerfile + ".dockerignore"
	text, err := os.ReadFile(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err == nil {
		c.ignored, err = parseIgnored(text)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	}
	return nil
}

// Close closes the directory.
func (c *Context) Close() error { return c.root.Close() }

func (c *Context) ignores(name string) bool { return covers(c.ignored, name) }

// Match implements Source.
func (c *Context) Match(_ context.Context, pattern string) (names []string, _ error) {
	all, err := fs.Glob(c.root.FS(), path.Join(".", path.Join("/", pattern)))
	for _, name := range all {
		if info, err := c.root.Stat(name); !c.ignores(name) || (err == nil && info.IsDir() && c.ignored.Exclusions()) {
			names = append(names, name)
		}
	}
	return names, err
}

// Describe implements Source.
func (c *Context) Describe(_ context.Context, name string) (*tar.Header, error) {
	info, err := c.root.Lstat(name)
	if err != nil {
		return nil, err
	}
	return c.header(name, info)
}

// header describes a file as root's.
func (c *Context) header(name string, info fs.FileInfo) (*tar.Header, error) {
	target, _ := c.root.Readlink(name) // Only a link's is used.
	described, err := tar.FileInfoHeader(info, filepath.ToSlash(target))
	if err != nil {
		return nil, err
	}
	header := &tar.Header{Typeflag: described.Typeflag, Mode: archive.UnixMode(info), Size: described.Size, Linkname: described.Linkname, ModTime: described.ModTime}
	if name == "." {
		header.Mode = 0o755 // Any user can read a mounted context, even one from a private directory.
	}
	return header, nil
}

// Pack implements Source.
func (c *Context) Pack(_ context.Context, w io.Writer, top string, filter Filter) error {
	return writeArchive(w, func(out *tar.Writer) error { return c.walk(top, filter, out, out.WriteHeader) })
}

// Key implements Source. Modification times do not affect it.
func (c *Context) Key(ctx context.Context, pattern string, filter Filter) (string, error) {
	sum := sha256.New()
	names, err := c.Match(ctx, pattern)
	for _, name := range filter.matches(pattern, names) {
		// A link's target counts too, for a copy that does not follow it.
		target, _ := c.root.Readlink(name)
		err = errors.Join(err, c.walk(name, filter, sum, func(h *tar.Header) error {
			_, err := fmt.Fprintf(sum, "%q %q %q %c %o %d %q\n", name, target, h.Name, h.Typeflag, h.Mode, h.Size, h.Linkname)
			return err
		}))
	}
	return fmt.Sprintf("%x", sum.Sum(nil)), err
}

// walk calls begin with each entry's header, and then writes the entry's content.
func (c *Context) walk(top string, filter Filter, content io.Writer, begin func(*tar.Header) error) error {
	link, _ := c.root.Lstat(top)
	selected := filter.selector(begin)
	return fs.WalkDir(c.root.FS(), top, func(name string, entry fs.DirEntry, err error) error {
		// A link that is named directly, and has no target inside the context, is copied as a link.
		if entry == nil && link != nil {
			entry, err = fs.FileInfoToDirEntry(link), nil
		}
		if err != nil {
			return err
		}
		relative := name
		if top != "." {
			relative = path.Clean("." + strings.TrimPrefix(name, top))
		}
		if ignored := c.ignores(name); name != top && (ignored || filter.prunes(relative)) {
			if entry.IsDir() && (!ignored || !c.ignored.Exclusions()) {
				return fs.SkipDir
			}
			return nil
		}
		info, err := entry.Info()
		if err != nil || entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
			return err
		}
		header, err := c.header(name, info)
		if err != nil {
			return err
		}
		header.Name = relative
		if passed, err := selected.offer(header); err != nil || !passed || header.Typeflag != tar.TypeReg {
			return err
		}
		file, err := c.root.Open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = io.CopyN(content, file, header.Size)
		return err
	})
}
