package builder

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"path"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// Source is where files are copied from.
type Source interface {
	// Match lists the files that match a pattern.
	Match(ctx context.Context, pattern string) ([]string, error)
	// Describe returns a file's type, mode, owner and time, without following a final link.
	Describe(ctx context.Context, name string) (*tar.Header, error)
	// Pack writes a file, or a directory with what passes the filter, as a tar archive in which it
	// is named ".".
	Pack(ctx context.Context, w io.Writer, name string, filter Filter) error
	// Key returns a cache key that changes whenever Pack would give other files for a pattern's matches.
	Key(ctx context.Context, pattern string, filter Filter) (string, error)
}

const wildcards = "*?["

// literal returns the pattern that matches only name.
var literal = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`).Replace

// splitPattern separates a clean pattern's leading names from the rest, which needs matching.
func splitPattern(pattern string) (fixed, rest string) {
	first := strings.IndexAny(pattern, wildcards+`\`)
	if first < 0 {
		return pattern, ""
	}
	fixed, _ = path.Split(pattern[:first])
	return path.Clean(fixed), pattern[len(fixed):]
}

// stat returns nil if there is no such file.
func (s *Stage) stat(ctx context.Context, name string, followLink bool) (*coppicev1.FileInfo, error) {
	found, err := s.b.Client.Files.StatFile(ctx, &coppicev1.StatFileRequest{Session: s.session, Location: client.Locate(name, root), FollowLink: followLink})
	if status.Code(err) == codes.NotFound {
		return nil, nil
	}
	return found.GetFile(), err
}

// Match implements Source.
func (s *Stage) Match(ctx context.Context, pattern string) (names []string, _ error) {
	if err := s.start(ctx); err != nil {
		return nil, err
	}
	return s.matchIn(ctx, "/", path.Join("/", pattern)[1:])
}

func (s *Stage) matchIn(ctx context.Context, dir, pattern string) (names []string, _ error) {
	fixed, rest := splitPattern(pattern)
	dir = path.Join(dir, fixed)
	found, err := s.stat(ctx, dir, rest != "")
	switch {
	case status.Code(err) == codes.InvalidArgument: // The path leads through a file.
		return nil, nil
	case found != nil && rest == "":
		return []string{dir}, nil
	case found.GetType() != coppicev1.FileType_FILE_TYPE_DIRECTORY:
		return nil, err
	}
	part, rest, _ := strings.Cut(rest, "/")
	for file, err := range s.b.Client.ListDirectory(ctx, &coppicev1.ListDirectoryRequest{Session: s.session, Location: client.Locate(dir, root)}) {
		if err != nil {
			return nil, err
		}
		base := path.Base(file.GetPath())
		switch ok, err := path.Match(part, base); {
		case err != nil:
			return nil, fmt.Errorf("the pattern %q: %w", part, err)
		case ok && rest == "":
			names = append(names, path.Join(dir, base))
		case ok && file.GetType() != coppicev1.FileType_FILE_TYPE_FILE:
			more, err := s.matchIn(ctx, path.Join(dir, base), rest)
			if err != nil {
				return nil, err
			}
			names = append(names, more...)
		}
	}
	return names, nil
}

// Describe implements Source.
func (s *Stage) Describe(ctx context.Context, name string) (*tar.Header, error) {
	file, err := s.stat(ctx, name, false)
	if err != nil {
		return nil, err
	} else if file == nil {
		return nil, fmt.Errorf("there is no %q", name)
	}
	header := &tar.Header{Typeflag: tar.TypeReg, Mode: int64(file.GetMode()), ModTime: file.GetModifyTime().AsTime(), Linkname: file.GetLinkTarget()}
	if file.GetType() == coppicev1.FileType_FILE_TYPE_DIRECTORY {
		header.Typeflag = tar.TypeDir
	} else if file.GetType() == coppicev1.FileType_FILE_TYPE_SYMLINK {
		header.Typeflag = tar.TypeSymlink
	}
	header.Uid, header.Gid, err = s.lookUp(ctx, file.GetOwner()+":"+file.GetGroup())
	return header, err
}

// Pack implements Source.
func (s *Stage) Pack(ctx context.Context, w io.Writer, name string, filter Filter) error {
	if filter.passesAll() {
		return s.b.Client.Download(ctx, s.session, name, w, client.TransferOptions{User: root, Archive: true, Exact: true})
	}
	return writeArchive(w, func(out *tar.Writer) error {
		selected, written := filter.selector(out.WriteHeader), map[string]bool{}
		return eachEntry(ctx, s, name, Filter{}, func(header *tar.Header, content io.Reader) error {
			add := func(header *tar.Header, content io.Reader) error {
				passed, err := selected.offer(header)
				if passed && err == nil {
					written[header.Name] = true
					_, err = io.Copy(out, content)
				}
				return err
			}
			if header.Typeflag != tar.TypeLink || written[header.Linkname] || !filter.passes(header.Name) {
				return add(header, content)
			}
			// The content came with another name of this file, which was left out.
			return eachEntry(ctx, s, path.Join(name, header.Name), Filter{}, func(file *tar.Header, content io.Reader) error {
				file.Name = header.Name
				return add(file, content)
			})
		})
	})
}

// Key implements Source. It uses the template's digest, which differs between two runs of
// the same steps.
func (s *Stage) Key(context.Context, string, Filter) (string, error) {
	if s.image != nil {
		return s.key, nil
	}
	return s.template, nil
}
