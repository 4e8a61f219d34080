package builder

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/buildtask"
	"github.com/coppice/coppice/internal/placeholder"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// mountedName is the name of a mount's files, both in its directory in the session and in the
// template of a cache.
const mountedName = "data"

// mount is one --mount of a RUN. It is a tmpfs, unless it has a source, a cache or a secret. Its
// exported fields are part of the step's cache key.
type mount struct {
	// Target is empty for a secret that is only a variable.
	Target   string
	ReadOnly bool
	// Bytes limits a tmpfs.
	Bytes int64

	// from has the files of a bind mount, or those that a new cache starts with, at Path.
	from      Source
	Path, Key string
	// Cache is the name of the template that holds a cache between steps.
	Cache string
	// Secret is a secret's name, and Variable is where else its placeholder goes.
	Secret, Variable string
	// These are for a secret's file, or the directory of a cache that starts empty.
	UID, GID int
	Mode     uint32
}

func (m mount) onDisk() bool { return m.from != nil || m.Cache != "" }

func (m mount) selection() selection { return selection{pattern: literal(m.Path), required: true} }

// mountDir is the directory on the session's disk for the files of a step's mount.
func mountDir(number int) string { return path.Join(buildtask.MountDir, strconv.Itoa(number)) }

// mount puts the mounts' files in the session and mounts them. It adds their variables to env.
func (s *Stage) mount(ctx context.Context, mounts []mount, env map[string]string) error {
	var task buildtask.Task
	for i, m := range mounts {
		next := buildtask.Mount{Target: m.Target, ReadOnly: m.ReadOnly, Bytes: m.Bytes}
		if m.Secret != "" {
			// A session that is no fork begins its own lineage.
			next.File = &buildtask.File{Content: placeholder.For(s.session, m.Secret), UID: m.UID, GID: m.GID, Mode: m.Mode}
			if m.Variable != "" {
				env[m.Variable] = next.File.Content
			}
		} else if m.onDisk() {
			next.Source = path.Join(mountDir(i), mountedName)
			if err := s.fill(ctx, mountDir(i), m); err != nil {
				return err
			}
		}
		if m.Target != "" {
			task.Mount = append(task.Mount, next)
		}
	}
	if len(task.Mount) == 0 {
		return nil
	}
	_, err := s.runTask(ctx, task)
	return err
}

// fill puts the files of a cache or a bind mount in dir.
func (s *Stage) fill(ctx context.Context, dir string, m mount) error {
	if m.Cache != "" {
		if found, err := s.loadCache(ctx, m.Cache, dir); err != nil {
			return fmt.Errorf("load the cache at %s, which --no-cache would empty: %w", m.Target, err)
		} else if found {
			return nil
		}
	}
	if m.from == nil {
		return s.unpack(ctx, dir, func(w *tar.Writer) error {
			return w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: mountedName, Mode: int64(m.Mode), Uid: m.UID, Gid: m.GID, ModTime: time.Now()})
		})
	}
	names, err := m.selection().match(ctx, m.from)
	if err != nil {
		return err
	}
	if err := s.receive(ctx, dir, m.from, names[0]); err != nil {
		return err
	}
	return checkUnchanged(ctx, m.Key, m.from, m.selection())
}

// receive copies a file or a directory into dir, as mountedName.
func (s *Stage) receive(ctx context.Context, dir string, from Source, name string) error {
	return s.unpack(ctx, dir, func(w *tar.Writer) error {
		return eachEntry(ctx, from, name, Filter{}, func(header *tar.Header, content io.Reader) error {
			if header.Name = path.Join(mountedName, header.Name); header.Typeflag == tar.TypeLink {
				header.Linkname = path.Join(mountedName, header.Linkname)
			}
			return addEntry(w, header, content)
		})
	})
}

// unmount stores the caches, and leaves nothing of the mounts in the session.
func (s *Stage) unmount(ctx context.Context, mounts []mount) error {
	if !slices.ContainsFunc(mounts, func(m mount) bool { return m.Target != "" }) {
		return nil
	}
	if _, err := s.runTask(ctx, buildtask.Task{Unmount: true}); err != nil {
		return err
	}
	for i, m := range mounts {
		if m.Cache != "" && !m.ReadOnly {
			// The step has done its work, which does not depend on the cache.
			if err := s.storeCache(ctx, m.Cache, mountDir(i)); err != nil {
				s.b.logf("  (the cache at %s was not kept: %s)", m.Target, status.Convert(err).Message())
			}
		}
	}
	if slices.ContainsFunc(mounts, mount.onDisk) {
		// A cached step has the disk's free blocks too. The snapshot flushes the zeros, which the
		// removal would otherwise drop.
		if _, err := s.runTask(ctx, buildtask.Task{Erase: true}); err != nil {
			return err
		}
		if _, err := s.snapshot(ctx); err != nil {
			return err
		}
	}
	_, err := s.b.Client.Files.RemoveFile(ctx, &coppicev1.RemoveFileRequest{Session: s.session, Location: client.Locate(buildtask.MountDir, root), Recursive: true})
	return err
}
