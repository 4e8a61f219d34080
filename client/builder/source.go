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

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/archive"
	"github.com/coppice/coppice/internal/textfile"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Source is where files are copied from.
type Source interface {
	// Match lists the files that match a pattern.
	Match(ctx context.Context, pattern string) ([]string, error)
	// Pack writes a file or a directory as a tar archive, in which it is named ".".
	Pack(ctx context.Context, w io.Writer, name string) error
	// Key returns a cache key that changes whenever a file that matches the patterns does.
	Key(ctx context.Context, patterns []string) (string, error)
}

const wildcards = "*?["

// Match implements Source. Only a pattern's last part may have wildcards.
func (s *Stage) Match(ctx context.Context, pattern string) (names []string, _ error) {
	dir, last := path.Split(path.Join("/", pattern))
	if err := s.start(ctx); err != nil || !strings.ContainsAny(last, wildcards) {
		return []string{dir + last}, err
	}
	for file, err := range s.b.Client.ListDirectory(ctx, &coppicev1.ListDirectoryRequest{Session: s.session, Location: client.Locate(dir, root)}) {
		if err != nil {
			return nil, err
		}
		if ok, _ := path.Match(last, path.Base(file.GetPath())); ok {
			names = append(names, file.GetPath())
		}
	}
	return names, nil
}

// Pack implements Source.
func (s *Stage) Pack(ctx context.Context, w io.Writer, name string) error {
	return s.b.Client.Download(ctx, s.session, name, w, client.TransferOptions{User: root, Archive: true, Exact: true})
}

// Key implements Source. It uses the template's digest, which differs between two runs of
// the same steps.
func (s *Stage) Key(context.Context, []string) (string, error) {
	if s.image != nil {
		return s.key, nil
	}
	return s.template, nil
}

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
	// The library detects some invalid patterns only while matching, and would then exclude nothing.
	for _, pattern := range patterns {
		if _, err := patternmatcher.MatchesOrParentMatches("any", []string{strings.TrimLeft(pattern, "! \t")}); err != nil {
			return nil, fmt.Errorf("the pattern %q: %w; folders are separated by /", pattern, err)
		}
	}
	return patternmatcher.New(patterns)
}

// Close closes the directory.
func (c *Context) Close() error { return c.root.Close() }

func (c *Context) ignores(name string) bool {
	ignored, _ := c.ignored.MatchesOrParentMatches(name) // parseIgnored has tried the patterns.
	return ignored && name != "."
}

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

// Pack implements Source. Every entry is owned by root.
func (c *Context) Pack(_ context.Context, w io.Writer, top string) error {
	out := tar.NewWriter(w)
	err := c.walk(top, out, out.WriteHeader)
	if err != nil {
		return err
	}
	return out.Close()
}

// Key implements Source. Modification times do not affect it.
func (c *Context) Key(ctx context.Context, patterns []string) (string, error) {
	sum := sha256.New()
	for _, pattern := range patterns {
		names, err := c.Match(ctx, pattern)
		for _, name := range names {
			err = errors.Join(err, c.walk(name, sum, func(h *tar.Header) error {
				_, err := fmt.Fprintf(sum, "%q %q %c %o %d %q\n", name, h.Name, h.Typeflag, h.Mode, h.Size, h.Linkname)
				return err
			}))
		}
		if err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%x", sum.Sum(nil)), nil
}

// walk calls begin with each entry's header, and then writes the entry's content.
func (c *Context) walk(top string, content io.Writer, begin func(*tar.Header) error) error {
	link, _ := c.root.Lstat(top)
	return fs.WalkDir(c.root.FS(), top, func(name string, entry fs.DirEntry, err error) error {
		// A link that is named directly, and has no target inside the context, is copied as a link.
		if entry == nil && link != nil {
			entry, err = fs.FileInfoToDirEntry(link), nil
		}
		if err != nil {
			return err
		}
		if name != top && c.ignores(name) {
			if entry.IsDir() && !c.ignored.Exclusions() {
				return fs.SkipDir
			}
			return nil
		}
		info, err := entry.Info()
		if err != nil || entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
			return err
		}
		target, _ := c.root.Readlink(name) // Only a link's is used.
		described, err := tar.FileInfoHeader(info, filepath.ToSlash(target))
		if err != nil {
			return err
		}
		if top != "." {
			name = "." + strings.TrimPrefix(name, top)
		}
		header := &tar.Header{Name: path.Clean(name), Typeflag: described.Typeflag, Mode: archive.UnixMode(info), Size: described.Size, Linkname: described.Linkname, ModTime: described.ModTime}
		if err := begin(header); err != nil || header.Typeflag != tar.TypeReg {
			return err
		}
		file, err := c.root.Open(path.Join(top, name))
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = io.CopyN(content, file, header.Size)
		return err
	})
}
