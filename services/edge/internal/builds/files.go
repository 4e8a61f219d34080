package builds

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/docker/go-units"
	"github.com/google/renameio/v2"
	"github.com/moby/go-archive/compression"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/archive"
	"github.com/coppice/coppice/internal/rpc"
)

const (
	// maxArchiveBytes limits the archive of one COPY, both compressed and uncompressed.
	maxArchiveBytes = 4 * units.GiB
	// maxStoredBytes is the total size at which new uploads are refused. The few that are in
	// progress may exceed it.
	maxStoredBytes = 16 * units.GiB
	filesKeptFor   = 24 * time.Hour
)

var errTooLarge = status.Error(codes.InvalidArgument, "the files of one COPY are over 4 GiB")

// FilesName returns the file name for an owner's archive with the given hash.
func FilesName(owner, hash string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(owner+" "+hash)))
}

// HasFiles reports whether an archive exists, and postpones its removal.
func (b *Builds) HasFiles(name string) bool {
	return os.Chtimes(filepath.Join(b.dir, name), time.Time{}, time.Now()) == nil
}

// PutFiles stores an archive.
func (b *Builds) PutFiles(ctx context.Context, name string, content io.Reader) error {
	select {
	case b.uploading <- struct{}{}:
		defer func() { <-b.uploading }()
	case <-ctx.Done():
		return ctx.Err()
	}
	entries, _ := os.ReadDir(b.dir)
	var kept int64
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			kept += info.Size()
		}
	}
	if kept > maxStoredBytes {
		return status.Error(codes.ResourceExhausted, "the edge holds 16 GiB of builds' files, which is the limit: each is kept for a day")
	}
	file, err := renameio.NewPendingFile(filepath.Join(b.dir, name), renameio.WithTempDir(b.dir))
	if err != nil {
		return err
	}
	defer file.Cleanup() //nolint:errcheck // What stays is swept.
	if n, err := io.Copy(file, io.LimitReader(content, maxArchiveBytes+1)); err != nil {
		return err
	} else if n > maxArchiveBytes {
		return errTooLarge
	}
	return file.CloseAtomicallyReplace()
}

// read calls use with a decompressed archive.
func (b *Builds) read(name string, use func(io.Reader) error) error {
	file, err := os.Open(filepath.Join(b.dir, name))
	if err != nil {
		return status.Error(codes.FailedPrecondition, "the files to copy were not uploaded")
	}
	defer file.Close()
	plain, err := compression.DecompressStream(file)
	if err != nil {
		return err
	}
	defer plain.Close()
	return use(plain)
}

// checkSize adds up the sizes in the headers, since a sparse file is larger than its data in the
// archive.
func checkSize(r io.Reader) error {
	const entryBytes = 4 * units.KiB
	for entries, room := tar.NewReader(r), int64(maxArchiveBytes); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if room -= min(max(header.Size, 0), maxArchiveBytes) + entryBytes; room < 0 {
			return errTooLarge
		}
	}
}

// unpack calls use with a temporary directory that holds an archive's files.
func (b *Builds) unpack(name string, use func(dir string) error) error {
	if err := b.read(name, checkSize); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(b.dir, "unpacked")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := b.read(name, func(r io.Reader) error { return archive.Unpack(r, dir) }); err != nil {
		return fmt.Errorf("unpack the files to copy: %w", err)
	}
	return use(dir)
}

// sweep periodically removes the files that no build has used recently.
func (b *Builds) sweep() {
	for wait := time.Duration(0); rpc.Sleep(b.lifetime, wait) == nil; wait = time.Hour {
		entries, _ := os.ReadDir(b.dir)
		for _, entry := range entries {
			if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > filesKeptFor {
				if err := os.RemoveAll(filepath.Join(b.dir, entry.Name())); err != nil {
					slog.Warn("could not remove a build's files", "error", err)
				}
			}
		}
	}
}
