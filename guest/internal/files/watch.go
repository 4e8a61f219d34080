package files

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/coppice/coppice/guest/internal/stream"
	"github.com/coppice/coppice/guest/internal/transfer"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const maxWatched = 8192

// eventTypes lists the types in the order in which they are reported when one event has several.
var eventTypes = []struct {
	op   fsnotify.Op
	name coppicev1.FileEventType
}{
	{fsnotify.Create, coppicev1.FileEventType_FILE_EVENT_TYPE_CREATE},
	{fsnotify.Write, coppicev1.FileEventType_FILE_EVENT_TYPE_WRITE},
	{fsnotify.Chmod, coppicev1.FileEventType_FILE_EVENT_TYPE_ATTRIBUTES},
	{fsnotify.Rename, coppicev1.FileEventType_FILE_EVENT_TYPE_RENAME},
	{fsnotify.Remove, coppicev1.FileEventType_FILE_EVENT_TYPE_REMOVE},
}

// OpenWatch opens a transfer of a directory's changes.
func (ts Transfers) OpenWatch(id string, p Path, recursive bool) error {
	return ts.Open(id, func(t *transfer.Transfer) error {
		w, err := newWatch(p, recursive)
		if err != nil {
			return p.wrap("watch", err)
		}
		output := ts.Streams.NewLosslessOutput(0)
		w.out = output.Writer(stream.Stdout)
		t.Output, t.Flush, t.Abort = output, w.flush, func() {
			output.Discard(errClosed)
			w.close()
		}
		if err := p.do("watch", w.begin); err != nil {
			t.Abort()
			return err
		}
		go func() { output.End(p.do("watch", w.follow)) }()
		return nil
	})
}

type watch struct {
	Path
	watcher   *fsnotify.Watcher
	recursive bool
	out       io.Writer
	// watched holds the directories of a recursive watch.
	watched map[string]bool

	// marker is a file in memory that only this watch sees. passed gets each of its events.
	marker        *os.File
	passed, ended chan struct{}
	flushing      *semaphore.Weighted
}

func newWatch(p Path, recursive bool) (w *watch, err error) {
	w = &watch{Path: p, recursive: recursive, watched: map[string]bool{}, passed: make(chan struct{}, 1), ended: make(chan struct{}), flushing: semaphore.NewWeighted(1)}
	if w.watcher, err = fsnotify.NewWatcher(); err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate("watch", unix.MFD_CLOEXEC)
	if err == nil {
		w.marker = os.NewFile(uintptr(fd), "/proc/self/fd/"+strconv.Itoa(fd))
		err = w.watcher.Add(w.marker.Name())
	}
	if err != nil {
		w.close()
		return nil, err
	}
	return w, nil
}

func (w *watch) close() { _, _ = w.watcher.Close(), w.marker.Close() }

func (w *watch) begin() error {
	if info, err := os.Stat(w.path); err != nil {
		return err
	} else if !info.IsDir() {
		return status.Errorf(codes.InvalidArgument, "%q is not a directory: watch the one that holds it", w.path)
	}
	if err := w.watcher.Add(w.path); err != nil || !w.recursive {
		return err
	}
	// The trailing slash makes the walk follow a symbolic link.
	return w.watchTree(w.path+"/", false)
}

// watchTree watches a tree. If isNew, it also reports the tree's contents, which may have been
// created before the watch was added.
func (w *watch) watchTree(top string, isNew bool) error {
	return filepath.WalkDir(top, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && isNew && name != top {
			op := fsnotify.Create
			if info, err := entry.Info(); err == nil && info.Mode().IsRegular() && info.Size() > 0 {
				op |= fsnotify.Write
			}
			err = w.report(name, op)
		}
		if err == nil && entry.IsDir() {
			err = w.add(name)
		}
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
			return nil
		}
		return err
	})
}

func (w *watch) add(dir string) error {
	if len(w.watched) >= maxWatched {
		return status.Errorf(codes.ResourceExhausted, "%q holds over %d directories: watch a smaller tree", w.path, maxWatched)
	}
	err := w.watcher.Add(dir)
	if err == nil {
		w.watched[filepath.Clean(dir)] = true
	}
	return err
}

// forget stops watching a tree that has been moved, whose events would come under its old name. If
// it is still in view, it is watched again under the new one.
func (w *watch) forget(top string) {
	for dir := range w.watched {
		if dir == top || strings.HasPrefix(dir, top+"/") {
			delete(w.watched, dir)
			_ = w.watcher.Remove(dir) // It may be gone already.
		}
	}
}

func (w *watch) follow() error {
	defer close(w.ended)
	// renamed is what the last event of a temporary file means, if that file's new name comes next.
	for renamed := fsnotify.Op(0); ; {
		var event fsnotify.Event
		var open bool
		select {
		case event, open = <-w.watcher.Events:
		case err := <-w.watcher.Errors:
			if errors.Is(err, fsnotify.ErrEventOverflow) {
				return status.Error(codes.DataLoss, "changes came faster than they were read: list the directory, and watch it again")
			}
			return err
		}
		if !open {
			return errClosed
		}
		if event.Name == w.marker.Name() {
			select {
			case w.passed <- struct{}{}:
			default: // Root can reach the marker through /proc.
			}
			continue
		}
		// Report an upload as a write to the target, and hide its temporary file.
		if strings.HasPrefix(filepath.Base(event.Name), uploadPrefix) {
			renamed = uploadOp(event)
			continue
		}
		if renamed != 0 && event.Has(fsnotify.Create) {
			event.Op, renamed = renamed, 0
		}
		if event.Has(fsnotify.Rename) && w.watched[event.Name] {
			w.forget(event.Name)
		} else if event.Has(fsnotify.Remove) {
			delete(w.watched, event.Name)
		}
		err := w.report(event.Name, event.Op)
		if err == nil && w.recursive && event.Has(fsnotify.Create) {
			err = w.watchTree(event.Name, true)
		}
		if err != nil {
			return err
		}
	}
}

// uploadOp returns what the renaming of a temporary file does to its target.
func uploadOp(event fsnotify.Event) fsnotify.Op {
	switch {
	case !event.Has(fsnotify.Rename):
		return 0
	case strings.HasSuffix(event.Name, overwriteSuffix):
		return fsnotify.Write
	default:
		return fsnotify.Create | fsnotify.Write
	}
}

// flush returns once every change from before the call has been reported. It changes the marker,
// whose event the kernel queues behind theirs.
func (w *watch) flush(ctx context.Context) error {
	if err := w.flushing.Acquire(ctx, 1); err != nil {
		return status.FromContextError(err).Err()
	}
	done := make(chan error, 1)
	go func() {
		defer w.flushing.Release(1)
		err := w.marker.Chmod(0)
		if err == nil {
			select {
			case <-w.passed:
			case <-w.ended:
			}
		}
		done <- w.wrap("flush the watch of", err)
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (w *watch) report(name string, op fsnotify.Op) error {
	name, err := filepath.Rel(w.path, name)
	if strings.HasPrefix(filepath.Base(name), uploadPrefix) {
		return err
	}
	for _, kind := range eventTypes {
		if err == nil && op.Has(kind.op) {
			_, err = protodelim.MarshalTo(w.out, &coppicev1.FileEvent{Name: validUTF8(name), Type: kind.name})
		}
	}
	return err
}
