package image

import (
	"cmp"
	"context"
	"os"
	"slices"
	"syscall"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
)

// maxRelatives is how many usable relatives a transfer looks at, nearest first.
const maxRelatives = 8

// relative is a similar stored image, such as an earlier snapshot or the template, whose files are
// also on this host. They are held open, so that deleting the directory during the transfer does
// no harm.
type relative struct {
	manifest *manifest
	files    map[string]relativeFile
}

type relativeFile struct {
	*storedv1.File
	local *os.File
}

// openRelatives skips candidates that are not stored, are no longer on this host, or belong to
// another organisation.
func (t *transfer) openRelatives(ctx context.Context, image Local, candidates []Local) error {
	for i, candidate := range candidates {
		usable := candidate.Owner == image.Owner || candidate.Owner == bucket.Operator
		if !usable || candidate.Ref == image.Ref || slices.Contains(candidates[:i], candidate) || len(t.relatives) == maxRelatives {
			continue
		}
		root, err := os.OpenRoot(candidate.Dir)
		if err != nil {
			continue
		}
		m, _, err := t.readManifest(ctx, candidate.Ref)
		if err == nil {
			t.relatives = append(t.relatives, openRelative(root, m))
		}
		root.Close()
		if err := ignoreMissingOrDamaged(err); err != nil {
			return err
		}
	}
	return nil
}

func openRelative(root *os.Root, m *manifest) *relative {
	r := &relative{manifest: m, files: map[string]relativeFile{}}
	for _, stored := range m.GetFiles() {
		local, err := root.OpenFile(stored.GetPath(), os.O_RDONLY|syscall.O_NONBLOCK, 0)
		if err != nil {
			continue
		}
		if info, err := local.Stat(); err != nil || !info.Mode().IsRegular() || uint64(info.Size()) != stored.GetSize() {
			local.Close()
			continue
		}
		r.files[stored.GetPath()] = relativeFile{stored, local}
	}
	return r
}

func (r *relative) close() {
	for _, file := range r.files {
		file.local.Close()
	}
}

// segment returns nil if the file, or that segment of it, is not there.
func (f relativeFile) segment(number uint32) *storedv1.Segment {
	i, ok := slices.BinarySearchFunc(f.GetSegments(), number, func(s *storedv1.Segment, number uint32) int {
		return cmp.Compare(s.GetNumber(), number)
	})
	if !ok {
		return nil
	}
	return f.GetSegments()[i]
}
