package files

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/guest/internal/fault"
	"github.com/coppice/coppice/internal/filename"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
)

// Walk visits the path and everything under it on the root filesystem, in the order of
// filename.Compare, skipping paths up to and including after. It runs as root.
func (p Path) Walk(after string, visit func(*guestv1.WalkedFile) error) error {
	var root syscall.Stat_t
	if err := syscall.Stat("/", &root); err != nil {
		return fault.Wrap(err, "stat the root directory")
	}
	w := walk{Path: p, root: &root, after: after, visit: visit}
	return fault.Wrap(w.enter(p.path), "walk %q", p.path)
}

type walk struct {
	Path
	root  *syscall.Stat_t
	after string
	visit func(*guestv1.WalkedFile) error
}

func (w walk) enter(name string) error {
	passed := filename.Compare(name, w.after) <= 0
	if passed && !filename.Within(w.after, name) {
		return nil
	}
	if len(name) >= syscall.PathMax {
		return status.Errorf(codes.ResourceExhausted,
			"the path that begins %.200q is longer than %d bytes: name a directory that does not hold it", name, syscall.PathMax-1)
	}
	info, err := os.Lstat(name)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	if err != nil || info.Sys().(*syscall.Stat_t).Dev != w.root.Dev {
		return err
	}
	if !passed {
		if err := w.visit(w.walkedFile(name, info)); err != nil {
			return err
		}
	}
	if !info.IsDir() {
		return nil
	}
	return w.enterChildren(name)
}

func (w walk) enterChildren(name string) error {
	for next := (&window{more: true}); next.more; {
		dir, err := os.OpenFile(name, os.O_RDONLY|syscall.O_DIRECTORY|syscall.O_NOFOLLOW, 0)
		if err != nil {
			return err
		}
		next, err = readWindow(dir, next.after)
		if err := errors.Join(err, dir.Close()); err != nil {
			return err
		}
		for _, next.after = range next.names {
			if err := w.enter(path.Join(name, next.after)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w walk) walkedFile(name string, info fs.FileInfo) *guestv1.WalkedFile {
	raw := info.Sys().(*syscall.Stat_t)
	file := &guestv1.WalkedFile{
		File: w.fileInfo(name, info), Uid: raw.Uid, Gid: raw.Gid, Inode: raw.Ino, ChangeTime: timestamppb.New(time.Unix(raw.Ctim.Unix())),
	}
	switch kind := info.Mode().Type(); kind {
	case 0, fs.ModeDir:
	case fs.ModeSymlink:
		target, _ := os.Readlink(name)
		file.Content = []byte(target)
	default:
		file.Content = fmt.Append(nil, kind, raw.Rdev)
	}
	return file
}

// Digest returns the SHA-256 of each regular file. It runs as root.
func Digest(ctx context.Context, paths [][]byte) ([][]byte, error) {
	buffer := make([]byte, chunkSize)
	var digests [][]byte
	for _, name := range paths {
		if err := ctx.Err(); err != nil {
			return nil, status.FromContextError(err).Err()
		}
		file, err := openSource(string(name), false, 0)
		if err != nil {
			return nil, fault.Wrap(err, "read %q", name)
		}
		hash := sha256.New()
		_, err = io.CopyBuffer(hash, struct{ io.Reader }{file}, buffer)
		if err := errors.Join(err, file.Close()); err != nil {
			return nil, fault.Wrap(err, "read %q", name)
		}
		digests = append(digests, hash.Sum(nil))
	}
	return digests, nil
}
