package builder

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path"
	"strings"

	"github.com/moby/go-archive/compression"
)

// sniffSize is enough of a file to decompress its first tar header from, even with bzip2.
const sniffSize = 1 << 20

// Copy describes a copy as Dockerfile's COPY does.
type Copy struct {
	Patterns    []string
	Destination string
	// Owner is USER[:GROUP], and Mode is as chmod takes it. Empty keeps the source's.
	Owner, Mode string
	// Extract unpacks the files that are tar archives, compressed or not.
	Extract bool
	// Parents keeps each file's path under the destination, or its part after "/./".
	Parents bool
	// Exclude has patterns as in .dockerignore.
	Exclude []string
}

// selection is what one of a copy's patterns asks of its source.
type selection struct {
	pattern string
	filter  Filter
	// required says that the pattern names one file.
	required bool
}

func (c Copy) selections() (all []selection, _ error) {
	exclude, err := compile(c.Exclude...)
	if err != nil {
		return nil, err
	}
	for _, pattern := range c.Patterns {
		next := selection{pattern, Filter{exclude: exclude}, !strings.ContainsAny(pattern, wildcards)}
		if c.Parents {
			dropped, kept, found := strings.Cut(pattern, "/./")
			if !found {
				dropped, kept = "", pattern
			}
			// Only the directory before the first wildcard needs to be read.
			fixed, rest := splitPattern(path.Join("/", kept))
			next.pattern, next.filter.base = path.Join("/", dropped, fixed), path.Join(".", fixed)
			if rest != "" {
				if next.filter.include, err = compile(rest); err != nil {
					return nil, err
				}
			}
		}
		all = append(all, next)
	}
	return all, nil
}

func keyOf(ctx context.Context, from Source, selections ...selection) (_ string, err error) {
	keys := make([]string, len(selections))
	for i, s := range selections {
		if keys[i], err = from.Key(ctx, s.pattern, s.filter); err != nil {
			return "", err
		}
	}
	return cacheKey(keys), nil
}

// checkUnchanged keeps a step out of the cache if its files are no longer those of its key.
func checkUnchanged(ctx context.Context, key string, from Source, selections ...selection) error {
	if now, err := keyOf(ctx, from, selections...); err != nil || now != key {
		return cmp.Or(err, errors.New("the files changed while they were copied: build again"))
	}
	return nil
}

func (s selection) match(ctx context.Context, from Source) ([]string, error) {
	names, err := from.Match(ctx, s.pattern)
	if err != nil || len(names) > 0 || !s.required {
		return s.filter.matches(s.pattern, names), err
	}
	if _, local := from.(*Context); local {
		return nil, fmt.Errorf("there is no %q in the build's context, or .dockerignore leaves it out", s.pattern)
	}
	return nil, fmt.Errorf("there is no %q in the stage or image that is read", s.pattern)
}

// Copy copies files into the stage. For a directory, it copies the contents.
func (s *Stage) Copy(ctx context.Context, from Source, c Copy) error {
	chmod, modeErr := parseMode(c.Mode)
	selections, err := c.selections()
	if err := errors.Join(modeErr, err); err != nil {
		return err
	}
	key, err := keyOf(ctx, from, selections...)
	if err != nil {
		return err
	}
	return s.step(ctx, func() (err error) {
		one := copier{Copy: c, stage: s, from: from, chmod: chmod}
		if one.uid, one.gid, err = s.lookUp(ctx, c.Owner); err != nil {
			return err
		}
		for _, selected := range selections {
			names, err := selected.match(ctx, from)
			if err != nil {
				return err
			}
			for _, name := range names {
				if err := one.copy(ctx, name, selected.filter); err != nil {
					return err
				}
			}
		}
		return checkUnchanged(ctx, key, from, selections...)
	}, "copy", c, s.Workdir, key)
}

type copier struct {
	Copy
	stage *Stage
	from  Source
	// uid and gid are the Owner's, who also owns the directories that are made on the way.
	uid, gid int
	chmod    func(*tar.Header)
	// taken says that a file has been copied to the destination itself.
	taken bool
}

func (c *copier) adjust(header *tar.Header) *tar.Header {
	if c.Owner != "" {
		header.Uid, header.Gid = c.uid, c.gid
	}
	c.chmod(header)
	return header
}

func (c *copier) copy(ctx context.Context, name string, filter Filter) error {
	pack := func(w io.Writer) error { return c.from.Pack(ctx, w, name, filter) }
	if c.Parents && filter.include == nil && filter.passes(".") {
		// A link stays a link, since it keeps its place among the other files.
		header, err := c.from.Describe(ctx, name)
		if err != nil {
			return err
		} else if header.Name = "."; header.Typeflag == tar.TypeSymlink {
			pack = func(w io.Writer) error {
				return writeArchive(w, func(out *tar.Writer) error { return out.WriteHeader(header) })
			}
		}
	}
	return pipe(pack, func(r io.Reader) error {
		source := tar.NewReader(r)
		top, err := source.Next()
		switch {
		case errors.Is(err, io.EOF) && !filter.passesAll():
			return nil
		case err != nil:
			return fmt.Errorf("read %q: %w", name, err)
		case c.Parents:
			return c.copyWithParents(ctx, name, filter.base, top, source)
		case top.Typeflag == tar.TypeDir:
			return c.upload(ctx, c.stage.absolute(c.Destination), top, source, source)
		default:
			return c.copyFile(ctx, name, top, source)
		}
	})
}

// copyWithParents copies name to the path kept under the destination.
func (c *copier) copyWithParents(ctx context.Context, name, kept string, top *tar.Header, source *tar.Reader) error {
	destination := c.stage.absolute(c.Destination)
	if top.Typeflag != tar.TypeDir {
		top.Name, name, kept = path.Base(kept), path.Dir(name), path.Dir(kept)
	}
	if err := c.makeParents(ctx, destination, name, kept); err != nil {
		return err
	}
	return c.upload(ctx, path.Join(destination, kept), top, source, source)
}

// makeParents makes what is missing of the path kept, after the source's directories that end at name.
func (c *copier) makeParents(ctx context.Context, destination, name, kept string) error {
	if kept == "." {
		return c.stage.makeDirectory(ctx, destination, c.uid, c.gid)
	}
	dir := path.Join(destination, kept)
	if there, err := c.stage.isDirectory(ctx, dir); there || err != nil {
		return err
	}
	if err := c.makeParents(ctx, destination, path.Dir(name), path.Dir(kept)); err != nil {
		return err
	}
	header, err := c.from.Describe(ctx, name)
	if err != nil {
		return err
	} else if header.Typeflag != tar.TypeDir {
		return c.stage.makeDirectory(ctx, dir, c.uid, c.gid)
	}
	header.Name = "."
	return c.stage.unpack(ctx, dir, func(w *tar.Writer) error { return w.WriteHeader(c.adjust(header)) })
}

func (c *copier) copyFile(ctx context.Context, name string, top *tar.Header, source *tar.Reader) error {
	destination := c.stage.absolute(c.Destination)
	content := bufio.NewReaderSize(source, sniffSize)
	if head, _ := content.Peek(sniffSize); c.Extract {
		if packed, err := isArchive(head); err != nil {
			return fmt.Errorf("decompress %q: %w", name, err)
		} else if packed {
			return c.extract(ctx, destination, content)
		}
	}
	into, err := c.stage.isDirectory(ctx, c.Destination)
	if err != nil {
		return err
	}
	if top.Name = path.Base(name); !into {
		if c.taken {
			return fmt.Errorf("several files cannot be copied to %q: end it with a slash", c.Destination)
		}
		c.taken = true
		destination, top.Name = path.Split(destination)
	}
	return c.upload(ctx, destination, top, content, source)
}

// isArchive fails only if it cannot tell, because the program xz is missing.
func isArchive(head []byte) (bool, error) {
	plain, err := compression.DecompressStream(bytes.NewReader(head))
	if errors.Is(err, exec.ErrNotFound) {
		return false, err
	} else if err == nil {
		defer plain.Close()
		_, err = tar.NewReader(plain).Next()
	}
	return err == nil, nil
}

func (c *copier) extract(ctx context.Context, dir string, archive io.Reader) error {
	plain, err := compression.DecompressStream(archive)
	if err != nil {
		return err
	}
	defer plain.Close()
	entries := tar.NewReader(plain)
	first, err := entries.Next()
	if err != nil {
		return err
	}
	return c.upload(ctx, dir, first, entries, entries)
}

// upload unpacks an entry and its content, and then the rest of its archive, into a directory.
func (c *copier) upload(ctx context.Context, dir string, first *tar.Header, content io.Reader, rest *tar.Reader) error {
	if err := c.stage.makeDirectory(ctx, dir, c.uid, c.gid); err != nil {
		return err
	}
	return c.stage.unpack(ctx, dir, func(w *tar.Writer) error {
		add := func(header *tar.Header, content io.Reader) error {
			if header.Typeflag == tar.TypeXGlobalHeader { // as from `git archive`
				return nil
			}
			return addEntry(w, c.adjust(header), content)
		}
		if err := add(first, content); err != nil {
			return err
		}
		return readArchive(rest, add)
	})
}
