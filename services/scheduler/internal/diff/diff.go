// Package diff compares the files of two snapshots, streaming both file lists in path order.
package diff

import (
	"bytes"
	"cmp"
	"context"
	"iter"

	"github.com/docker/go-units"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/filename"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	// maxComparedSize is the size of the largest file whose content is compared.
	maxComparedSize = 256 * units.MiB
	// A page is sent once its changes take pageBytes, or its files to hash add up to pageHashBytes.
	pageBytes     = 256 * units.KiB
	pageHashBytes = 256 * units.MiB
)

// Tree is the files of one snapshot.
type Tree interface {
	// Walk yields files in the order of filename.Compare. It stops after an error.
	Walk(context.Context) iter.Seq2[*guestv1.WalkedFile, error]
	// Digest hashes regular files.
	Digest(ctx context.Context, paths [][]byte) ([][]byte, error)
}

// Compare sends the changes from one tree to another, a page at a time. It reports
// whether either had any file.
func Compare(ctx context.Context, from, to Tree, send func([]*coppicev1.FileChange) error) (found bool, err error) {
	p := page{trees: [2]Tree{from, to}, send: send}
	for pair, err := range pairs(from.Walk(ctx), to.Walk(ctx)) {
		if err != nil {
			return found, err
		}
		found = true
		if p.add(pair[0], pair[1]); p.size >= pageBytes || p.hashBytes >= pageHashBytes {
			if err := p.flush(ctx); err != nil {
				return found, err
			}
		}
	}
	return found, p.flush(ctx)
}

// pairs merges two walks by path. A file that is missing from one walk is nil in its pair.
func pairs(a, b iter.Seq2[*guestv1.WalkedFile, error]) iter.Seq2[[2]*guestv1.WalkedFile, error] {
	return func(yield func([2]*guestv1.WalkedFile, error) bool) {
		nextA, stopA := iter.Pull2(a)
		defer stopA()
		nextB, stopB := iter.Pull2(b)
		defer stopB()
		x, errA, _ := nextA()
		y, errB, _ := nextB()
		for errA == nil && errB == nil && (x != nil || y != nil) {
			var pair [2]*guestv1.WalkedFile
			order := filename.Compare(filename.FromMessage(x.GetFile()), filename.FromMessage(y.GetFile()))
			takeA, takeB := y == nil || (x != nil && order <= 0), x == nil || (y != nil && order >= 0)
			if takeA {
				pair[0] = x
				x, errA, _ = nextA()
			}
			if takeB {
				pair[1] = y
				y, errB, _ = nextB()
			}
			if !yield(pair, nil) {
				return
			}
		}
		if err := cmp.Or(errA, errB); err != nil {
			yield([2]*guestv1.WalkedFile{}, err)
		}
	}
}

// page collects the changes that have not been sent yet.
type page struct {
	trees [2]Tree
	send  func([]*coppicev1.FileChange) error

	entries   []entry
	size      int
	hashBytes uint64
}

type entry struct {
	*coppicev1.FileChange
	// metadataChanged means that the mode or the owner differs.
	metadataChanged bool
	// needsHash means that only hashing can tell whether the content differs.
	needsHash bool
}

func (p *page) add(before, after *guestv1.WalkedFile) {
	oldFile, newFile := before.GetFile(), after.GetFile()
	e := entry{FileChange: &coppicev1.FileChange{Path: cmp.Or(newFile, oldFile).GetPath(), Before: oldFile, After: newFile, Kind: coppicev1.FileChangeKind_FILE_CHANGE_KIND_CHANGED}}
	e.metadataChanged = oldFile.GetMode() != newFile.GetMode() || before.GetUid() != after.GetUid() || before.GetGid() != after.GetGid()
	regular := newFile.GetType() == coppicev1.FileType_FILE_TYPE_FILE
	switch {
	case before == nil:
		e.Kind = coppicev1.FileChangeKind_FILE_CHANGE_KIND_ADDED
	case after == nil:
		e.Kind = coppicev1.FileChangeKind_FILE_CHANGE_KIND_REMOVED
	case oldFile.GetType() != newFile.GetType(), !bytes.Equal(before.GetContent(), after.GetContent()), regular && oldFile.GetSize() != newFile.GetSize():
		e.Content = coppicev1.ContentComparison_CONTENT_COMPARISON_DIFFERENT
	case !regular || newFile.GetSize() == 0 || isUnmodified(before, after):
		if e.Content = coppicev1.ContentComparison_CONTENT_COMPARISON_SAME; !e.metadataChanged {
			return
		}
	case newFile.GetSize() > maxComparedSize:
		e.Content = coppicev1.ContentComparison_CONTENT_COMPARISON_UNKNOWN
	default:
		e.needsHash = true
		p.hashBytes += newFile.GetSize()
	}
	p.entries, p.size = append(p.entries, e), p.size+proto.Size(e.FileChange)
}

func isUnmodified(before, after *guestv1.WalkedFile) bool {
	return before.GetInode() == after.GetInode() && proto.Equal(before.GetChangeTime(), after.GetChangeTime()) &&
		proto.Equal(before.GetFile().GetModifyTime(), after.GetFile().GetModifyTime())
}

func (p *page) flush(ctx context.Context) error {
	digests, err := p.digests(ctx)
	if err != nil {
		return err
	}
	var changes []*coppicev1.FileChange
	hashed := 0
	for _, e := range p.entries {
		if e.needsHash {
			e.Content = coppicev1.ContentComparison_CONTENT_COMPARISON_DIFFERENT
			if bytes.Equal(digests[0][hashed], digests[1][hashed]) {
				e.Content = coppicev1.ContentComparison_CONTENT_COMPARISON_SAME
			}
			hashed++
		}
		if e.metadataChanged || e.GetContent() != coppicev1.ContentComparison_CONTENT_COMPARISON_SAME {
			changes = append(changes, e.FileChange)
		}
	}
	if p.entries, p.size, p.hashBytes = nil, 0, 0; len(changes) == 0 {
		return nil
	}
	return p.send(changes)
}

// digests hashes, in both trees, the files that need it.
func (p *page) digests(ctx context.Context) (digests [2][][]byte, err error) {
	var paths [][]byte
	for _, e := range p.entries {
		if e.needsHash {
			paths = append(paths, []byte(filename.FromMessage(e.GetAfter())))
		}
	}
	if len(paths) == 0 {
		return digests, nil
	}
	both, ctx := errgroup.WithContext(ctx)
	for i, tree := range p.trees {
		both.Go(func() (err error) {
			if digests[i], err = tree.Digest(ctx, paths); err == nil && len(digests[i]) != len(paths) {
				return status.Error(codes.DataLoss, "a snapshot's viewer sent the wrong number of digests")
			}
			return err
		})
	}
	err = both.Wait()
	return digests, err
}
