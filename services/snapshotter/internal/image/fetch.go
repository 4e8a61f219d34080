package image

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"slices"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/bucket"
	"github.com/coppice/coppice/services/snapshotter/internal/pack"
	"github.com/coppice/coppice/services/snapshotter/internal/seal"
)

// rangeReads is how many ranges one fetch downloads at a time.
const rangeReads = 4

// download is the state of one Fetch.
type download struct {
	*transfer
	manifest *manifest
	ranges   *errgroup.Group
	files    []*os.File
}

// Fetch downloads an image, and returns the number of bytes downloaded. finalDir, if set, is
// where the caller will move the image to. Relatives are then looked for among earlier transfers too.
func (r *Repository) Fetch(ctx context.Context, image Local, relatives []Local, finalDir string) (uint64, error) {
	for {
		d := &download{transfer: r.newTransfer()}
		m, version, err := d.readManifest(ctx, image.Ref)
		if errors.Is(err, bucket.ErrAbsent) {
			return 0, status.Errorf(codes.NotFound, "the image %s is not in storage", image.Name)
		}
		if err != nil {
			return 0, err
		}
		d.manifest = m
		if err = d.run(ctx, image, relatives, finalDir); !seal.IsDamaged(err) {
			return d.objects.Downloaded.Load(), err
		}
		// A fetch holds no lease. If the manifest was deleted or replaced meanwhile, its packs may
		// have been collected. That is not damage, so the fetch starts again.
		if now, statErr := r.objects.Version(ctx, m.key); now == version || (statErr != nil && !errors.Is(statErr, bucket.ErrAbsent)) {
			return 0, cmp.Or(statErr, err)
		}
	}
}

func (d *download) run(ctx context.Context, image Local, relatives []Local, finalDir string) (err error) {
	defer d.close()
	if finalDir != "" {
		found, end := d.repository.residents.beginFetch(ctx, Local{image.Ref, finalDir}, d.manifest)
		defer func() { end(err == nil) }()
		relatives = slices.Concat(relatives, found)
	}
	root, err := os.OpenRoot(image.Dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := d.openRelatives(ctx, image, relatives); err != nil {
		return err
	}
	if err := prepareDir(root, d.manifest); err != nil {
		return err
	}

	d.ranges, ctx = errgroup.WithContext(ctx)
	d.ranges.SetLimit(1 + rangeReads)
	d.ranges.Go(func() error {
		for _, file := range d.manifest.GetFiles() {
			if err := d.fetchFile(ctx, root, file); err != nil {
				return err
			}
		}
		return nil
	})
	err = d.ranges.Wait()
	for _, file := range d.files {
		if err == nil {
			err = file.Sync()
		}
		err = cmp.Or(err, file.Close())
	}
	if err != nil {
		return err
	}
	return syncDirectories(root, d.manifest)
}

func (d *download) fetchFile(ctx context.Context, root *os.Root, stored *storedv1.File) error {
	file, err := root.OpenFile(stored.GetPath(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, fileMode)
	if err != nil {
		return err
	}
	d.files = append(d.files, file)
	if err := errors.Join(file.Chmod(fileMode), file.Truncate(int64(stored.GetSize()))); err != nil {
		return err
	}
	for _, segment := range stored.GetSegments() {
		if err := ctx.Err(); err != nil {
			return err
		}
		pieces, err := d.pieces(ctx, d.manifest, segment)
		if err != nil {
			return err
		}
		for _, relative := range d.relatives {
			if pieces, err = d.copyFromRelative(ctx, file, pieces, relative.manifest, relative.files[stored.GetPath()]); err != nil {
				return err
			}
		}
		if err := d.startDownloads(ctx, file, pieces, d.manifest.packsOf(segment)); err != nil {
			return err
		}
	}
	return nil
}

func (d *download) startDownloads(ctx context.Context, file *os.File, pieces []piece, packs []bucket.Pack) error {
	if len(pieces) == 0 {
		return nil
	}
	found, err := d.locateAll(ctx, d.manifest, idsOf(pieces), packs)
	if err != nil {
		return err
	}
	places := map[seal.ID][]piece{}
	for _, p := range pieces {
		places[p.ID] = append(places[p.ID], p)
	}
	for _, chunks := range pack.Ranges(found) {
		d.ranges.Go(func() error {
			err := d.reader.Read(ctx, chunks, func(id seal.ID, data []byte) error {
				return d.write(file, places[id], data)
			})
			// Start writeback now, so that the final sync has little left to do. That sync reports
			// any failure.
			first, last := places[chunks[0].ID][0], places[chunks[len(chunks)-1].ID][0]
			if err == nil && last.end() > first.offset {
				_ = unix.SyncFileRange(int(file.Fd()), first.offset, last.end()-first.offset, unix.SYNC_FILE_RANGE_WRITE)
			}
			return err
		})
	}
	return nil
}

func (d *download) write(file *os.File, places []piece, data []byte) error {
	for _, p := range places {
		if int64(len(data)) != p.size {
			return seal.Damaged(d.manifest.key, "gives a chunk the wrong size")
		}
		if _, err := file.WriteAt(data, p.offset); err != nil {
			return err
		}
	}
	return nil
}

// copyFromRelative copies the pieces that a relative's local file also has, and returns the
// others.
func (d *download) copyFromRelative(ctx context.Context, file *os.File, pieces []piece, m *manifest, theirs relativeFile) ([]piece, error) {
	if len(pieces) == 0 {
		return nil, nil
	}
	offsets, inPlace := map[seal.ID]int64{}, map[piece]bool{}
	// gVisor packs its memory pages, so a chunk may have moved to a neighbouring segment.
	number := uint32(pieces[0].offset / segmentSize)
	for _, near := range []uint32{number - 1, number + 1, number} {
		segment := theirs.segment(near)
		if segment == nil {
			continue
		}
		available, err := d.pieces(ctx, m, segment)
		if err := ignoreMissingOrDamaged(err); err != nil {
			return nil, err
		}
		for _, p := range available {
			offsets[p.ID], inPlace[p] = p.offset, true
		}
	}
	// Prefer the same offset in the relative, so that the two files share blocks.
	source := func(p piece) (int64, bool) {
		if inPlace[p] {
			return p.offset, true
		}
		offset, ok := offsets[p.ID]
		return offset, ok
	}

	var rest []piece
	for len(pieces) > 0 {
		from, ok := source(pieces[0])
		to, n := pieces[0].offset, 1
		for ; ok && n < len(pieces) && pieces[n].offset == pieces[n-1].end(); n++ {
			if next, ok := source(pieces[n]); !ok || next-from != pieces[n].offset-to {
				break
			}
		}
		// If the copy fails, download instead. The download reports any problem with the target
		// file.
		if !ok || copyRange(file, to, theirs.local, from, pieces[n-1].end()-to) != nil {
			rest = append(rest, pieces[:n]...)
		}
		pieces = pieces[n:]
	}
	return rest, nil
}

// copyRange is copy_file_range, which on btrfs shares the blocks.
func copyRange(dst *os.File, to int64, src *os.File, from, size int64) error {
	if _, err := dst.Seek(to, io.SeekStart); err != nil {
		return err
	}
	if _, err := src.Seek(from, io.SeekStart); err != nil {
		return err
	}
	_, err := io.CopyN(dst, src, size)
	return err
}
