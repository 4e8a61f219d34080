package files

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/fsnotify/fsnotify"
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
		watcher, err := fsnotify.NewWatcher()
		if err != nil {
			return p.wrap("watch", err)
		}
		output := ts.Streams.NewLosslessOutput(0)
		w := &watch{Path: p, watcher: watcher, recursive: recursive, out: output.Writer(stream.Stdout)}
		t.Output, t.Abort = output, func() {
			output.Discard(errClosed)
			_ = watcher.Close()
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
	// watched is an upper bound on the number of watched directories.
	watched int
}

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
			err = w.report(name, fsnotify.Create)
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
	if w.watched++; w.watched > maxWatched {
		if w.watched = len(w.watcher.WatchList()) + 1; w.watched > maxWatched {
			return status.Errorf(codes.ResourceExhausted, "%q holds over %d directories: watch a smaller tree", w.path, maxWatched)
		}
	}
	return w.watcher.Add(dir)
}

func (w *watch) follow() error {
	for uploaded := false; ; {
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
		// Report an upload as a write to the target, and hide its temporary file.
		if strings.HasPrefix(filepath.Base(event.Name), uploadPrefix) {
			uploaded = event.Has(fsnotify.Rename)
			continue
		}
		if uploaded && event.Has(fsnotify.Create) {
			event.Op, uploaded = event.Op|fsnotify.Write, false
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
