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
	"path"
	"strconv"
	"strings"

	"github.com/moby/go-archive/compression"
	"github.com/moby/sys/user"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxAccounts limits how much of /etc/passwd and /etc/group is read, because a step may have
	// written anything there.
	maxAccounts = 4 << 20
	// sniffSize is enough of a file to decompress its first tar header from, even with bzip2.
	sniffSize = 1 << 20
)

// Copy describes a copy as Dockerfile's COPY does.
type Copy struct {
	Patterns    []string
	Destination string
	// Owner is USER[:GROUP], and Mode is octal. Empty keeps the source's.
	Owner, Mode string
	// Extract unpacks the files that are tar archives, compressed or not.
	Extract bool
}

// Copy copies files into the stage. For a directory, it copies the contents.
func (s *Stage) Copy(ctx context.Context, from Source, c Copy) error {
	mode, err := strconv.ParseInt("0"+c.Mode, 8, 13)
	if err != nil {
		return fmt.Errorf("the mode %q is not an octal one, such as 755", c.Mode)
	}
	key, err := from.Key(ctx, c.Patterns)
	if err != nil {
		return err
	}
	return s.step(ctx, func() error {
		uid, gid, err := s.lookUp(ctx, c.Owner)
		if err != nil {
			return err
		}
		names, err := match(ctx, from, c.Patterns)
		if err != nil {
			return err
		}
		one := copier{stage: s, destination: s.absolute(c.Destination), extract: c.Extract, uid: uid, gid: gid, adjust: func(h *tar.Header) {
			if c.Owner != "" {
				h.Uid, h.Gid = uid, gid
			}
			if c.Mode != "" {
				h.Mode = mode
			}
		}}
		if one.into, err = s.isDirectory(ctx, c.Destination); err != nil {
			return err
		} else if len(names) > 1 && !one.into {
			return fmt.Errorf("several files cannot be copied to %q: end it with a slash", c.Destination)
		}
		for _, name := range names {
			err := pipe(func(w io.Writer) error { return from.Pack(ctx, w, name) }, func(r io.Reader) error { return one.copy(ctx, tar.NewReader(r), name) })
			if err != nil {
				return err
			}
		}
		if now, err := from.Key(ctx, c.Patterns); err != nil || now != key {
			return cmp.Or(err, errors.New("the files changed while they were copied: build again"))
		}
		return nil
	}, "copy", c, s.Workdir, key)
}

func match(ctx context.Context, from Source, patterns []string) (all []string, _ error) {
	for _, pattern := range patterns {
		names, err := from.Match(ctx, pattern)
		if err != nil {
			return nil, err
		}
		if len(names) == 0 && !strings.ContainsAny(pattern, wildcards) {
			return nil, fmt.Errorf("there is no %q in the build's context, or .dockerignore leaves it out", pattern)
		}
		all = append(all, names...)
	}
	return all, nil
}

func (s *Stage) isDirectory(ctx context.Context, name string) (bool, error) {
	if strings.HasSuffix(name, "/") || path.Base(name) == "." {
		return true, nil
	}
	found, err := s.b.Client.Files.StatFile(ctx, &coppicev1.StatFileRequest{Session: s.session, Location: client.Locate(s.absolute(name), root), FollowLink: true})
	if status.Code(err) == codes.NotFound {
		err = nil
	}
	return found.GetFile().GetType() == coppicev1.FileType_FILE_TYPE_DIRECTORY, err
}

type copier struct {
	stage       *Stage
	destination string
	// into says that the destination is a directory.
	into, extract bool
	// uid and gid own the directories that are made on the way.
	uid, gid int
	adjust   func(*tar.Header)
}

func (c copier) copy(ctx context.Context, source *tar.Reader, name string) error {
	top, err := source.Next()
	if err != nil {
		return fmt.Errorf("read %q: %w", name, err)
	}
	if top.Typeflag == tar.TypeDir {
		return c.upload(ctx, c.destination, top, source, source)
	}
	content := bufio.NewReaderSize(source, sniffSize)
	if head, _ := content.Peek(sniffSize); c.extract && isArchive(head) {
		plain, err := compression.DecompressStream(content)
		if err != nil {
			return err
		}
		defer plain.Close()
		inner := tar.NewReader(plain)
		first, err := inner.Next()
		if err != nil {
			return err
		}
		return c.upload(ctx, c.destination, first, inner, inner)
	}
	dir, base := c.destination, path.Base(name)
	if !c.into {
		dir, base = path.Split(dir)
	}
	top.Name = base
	return c.upload(ctx, dir, top, content, source)
}

func isArchive(head []byte) bool {
	plain, err := compression.DecompressStream(bytes.NewReader(head))
	if err != nil {
		return false
	}
	defer plain.Close()
	_, err = tar.NewReader(plain).Next()
	return err == nil
}

// upload unpacks an entry and its content, and then the rest of its archive, into a directory.
func (c copier) upload(ctx context.Context, dir string, header *tar.Header, content io.Reader, rest *tar.Reader) error {
	if err := c.stage.makeDirectory(ctx, dir, c.uid, c.gid); err != nil {
		return err
	}
	return c.stage.unpack(ctx, dir, func(w *tar.Writer) (err error) {
		for ; err == nil; content = rest {
			header.Format, header.Name = tar.FormatPAX, "./"+strings.TrimLeft(header.Name, "/")
			c.adjust(header)
			if err := w.WriteHeader(header); err != nil {
				return err
			}
			if _, err = io.Copy(w, content); err == nil {
				header, err = rest.Next()
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
}

// lookUp resolves USER[:GROUP] in the stage. A bare number is both the user and the group.
func (s *Stage) lookUp(ctx context.Context, owner string) (uid, gid int, _ error) {
	if number, err := strconv.Atoi("0" + owner); err == nil {
		return number, number, nil
	}
	var files [2]bytes.Buffer
	for i, name := range []string{"/etc/passwd", "/etc/group"} {
		err := pipe(
			func(w io.Writer) error {
				return s.b.Client.Download(ctx, s.session, name, w, client.TransferOptions{User: root})
			},
			func(r io.Reader) error { _, err := files[i].ReadFrom(io.LimitReader(r, maxAccounts)); return err })
		if err != nil && status.Code(err) != codes.NotFound {
			return 0, 0, err
		}
	}
	found, err := user.GetExecUser(owner, nil, &files[0], &files[1])
	if err != nil {
		return 0, 0, fmt.Errorf("the owner %q: %w", owner, err)
	}
	return found.Uid, found.Gid, nil
}
