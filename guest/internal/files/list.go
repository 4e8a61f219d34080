package files

import (
	"encoding/base64"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// windowNames is how many names are cached from one pass over a directory.
const windowNames = 1 << 16

// Lister lists directories. It caches the names that follow the last page, so a huge directory is
// neither held in memory nor read again for each page.
type Lister struct{ last atomic.Pointer[window] }

// window is a sorted run of the names in dir that come after the name after.
type window struct {
	dir, after string
	names      []string
	more       bool
}

// List returns up to size entries, of about maxBytes at most, and the next page's token.
func (l *Lister) List(p Path, token string, size, maxBytes int) (files []*coppicev1.FileInfo, next string, err error) {
	after, err := base64.RawURLEncoding.DecodeString(token)
	if err != nil {
		return nil, "", status.Error(codes.InvalidArgument, "the page token is not from this list: start again without one")
	}
	err = p.do("list", func() error {
		dir, err := os.OpenFile(p.path, os.O_RDONLY|syscall.O_DIRECTORY, 0)
		if err != nil {
			return err
		}
		defer dir.Close()
		w := l.last.Swap(nil)
		if w == nil || w.dir != p.path || w.after != string(after) || len(w.names) == 0 {
			if w, err = readWindow(dir, string(after)); err != nil {
				return err
			}
		}
		for len(w.names) > 0 && len(files) < size && maxBytes > 0 {
			w.after, w.names = w.names[0], w.names[1:]
			file, err := p.stat(path.Join(p.path, w.after), false)
			if errors.Is(err, fs.ErrNotExist) {
				continue // removed since it was listed
			}
			if err != nil {
				return err
			}
			files, maxBytes = append(files, file), maxBytes-proto.Size(file)
		}
		if len(w.names) > 0 || w.more {
			next = base64.RawURLEncoding.EncodeToString([]byte(w.after))
			l.last.Store(w)
		}
		return nil
	})
	return files, next, err
}

func readWindow(dir *os.File, after string) (*window, error) {
	w := &window{dir: dir.Name(), after: after}
	for {
		names, err := dir.Readdirnames(1024)
		done := errors.Is(err, io.EOF)
		if err != nil && !done {
			return nil, err
		}
		w.names = append(w.names, slices.DeleteFunc(names, func(name string) bool { return name <= after })...)
		if done || len(w.names) >= 2*windowNames {
			slices.Sort(w.names)
			if len(w.names) > windowNames {
				w.names, w.more = slices.Delete(w.names, windowNames, len(w.names)), true
			}
		}
		if done {
			return w, nil
		}
	}
}
