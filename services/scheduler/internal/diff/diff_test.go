package diff

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/filename"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// fakeTree gives its files another inode than the other tree, so their content must be compared.
type fakeTree struct {
	files   map[string]string
	inode   uint64
	failure error
}

func (f fakeTree) Walk(context.Context) iter.Seq2[*guestv1.WalkedFile, error] {
	return func(yield func(*guestv1.WalkedFile, error) bool) {
		for _, path := range slices.SortedFunc(maps.Keys(f.files), filename.Compare) {
			info := &coppicev1.FileInfo{Path: path, Type: coppicev1.FileType_FILE_TYPE_FILE, Size: uint64(len(f.files[path]))}
			if !yield(&guestv1.WalkedFile{File: info, Inode: f.inode}, nil) {
				return
			}
		}
		if f.failure != nil {
			yield(nil, f.failure)
		}
	}
}

func (f fakeTree) Digest(_ context.Context, paths [][]byte) (digests [][]byte, err error) {
	for _, path := range paths {
		digests = append(digests, []byte(f.files[string(path)]))
	}
	return digests, nil
}

func changes(t *testing.T, from, to fakeTree) (map[string]coppicev1.FileChangeKind, error) {
	found := map[string]coppicev1.FileChangeKind{}
	_, err := Compare(t.Context(), from, to, func(page []*coppicev1.FileChange) error {
		for _, change := range page {
			found[change.GetPath()] = change.GetKind()
		}
		return nil
	})
	return found, err
}

func TestChangesAreFoundAcrossManyPages(t *testing.T) {
	from, to := fakeTree{files: map[string]string{}, inode: 1}, fakeTree{files: map[string]string{}, inode: 2}
	want := map[string]coppicev1.FileChangeKind{}
	for i := range 20_000 {
		// As plain strings, these would sort differently from a walk.
		path := fmt.Sprintf("/%d%c%d", i%7, "/.-"[i%3], i)
		from.files[path], to.files[path] = "old", "old"
		switch i % 5 {
		case 0:
			delete(from.files, path)
			want[path] = coppicev1.FileChangeKind_FILE_CHANGE_KIND_ADDED
		case 1:
			delete(to.files, path)
			want[path] = coppicev1.FileChangeKind_FILE_CHANGE_KIND_REMOVED
		case 2:
			to.files[path], want[path] = "new", coppicev1.FileChangeKind_FILE_CHANGE_KIND_CHANGED
		}
	}
	found, err := changes(t, from, to)
	require.NoError(t, err)
	assert.Equal(t, want, found)
}

func TestAFailedWalkReportsNoRemovals(t *testing.T) {
	broken := errors.New("broken")
	found, err := changes(t, fakeTree{files: map[string]string{"/a": "", "/b": ""}}, fakeTree{files: map[string]string{"/a": ""}, failure: broken})
	require.ErrorIs(t, err, broken)
	assert.Empty(t, found)
}
