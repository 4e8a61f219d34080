package image

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"

	storedv1 "github.com/coppice/coppice/proto/coppice/stored/v1"
	"github.com/coppice/coppice/services/snapshotter/internal/chunker"
	"github.com/coppice/coppice/services/snapshotter/internal/extent"
)

// windowSize is how much of a file is read before it is hashed.
const windowSize = 2 << 20

// pendingSegment is a segment that is being uploaded.
type pendingSegment struct {
	extent.Span
	file *os.File
	// unread marks the pages that hold data and are not yet in pieces.
	unread [segmentPages]bool
	pieces []piece
}

// pagesIn returns the marks of the pages that overlap a byte range.
func (seg *pendingSegment) pagesIn(marks *[segmentPages]bool, start, end int64) []bool {
	return marks[(max(start, seg.Start)-seg.Start)/pageSize : (min(end, seg.End)-seg.Start+pageSize-1)/pageSize]
}

func mark(pages []bool, value bool) {
	for i := range pages {
		pages[i] = value
	}
}

func (u *upload) uploadFile(ctx context.Context, root *os.Root, stored *storedv1.File) error {
	file, err := root.Open(stored.GetPath())
	if err != nil {
		return err
	}
	defer file.Close()

	size := int64(stored.GetSize())
	data, err := extent.NextData(file, 0)
	for err == nil && data.Start < min(data.End, size) {
		start := data.Start / segmentSize * segmentSize
		seg := &pendingSegment{Span: extent.Span{Start: start, End: min(start+segmentSize, size)}, file: file}
		if data, err = seg.markData(data); err == nil {
			err = u.uploadSegment(ctx, stored, seg)
		}
	}
	return err
}

// markData marks the segment's data as unread. It takes the first span of data in the segment, and
// returns the first one after the segment.
func (seg *pendingSegment) markData(data extent.Span) (_ extent.Span, err error) {
	for err == nil && data.Start < min(data.End, seg.End) {
		mark(seg.pagesIn(&seg.unread, data.Start, data.End), true)
		if data.End > seg.End {
			return extent.Span{Start: seg.End, End: data.End}, nil
		}
		data, err = extent.NextData(seg.file, data.End)
	}
	return data, err
}

func (u *upload) uploadSegment(ctx context.Context, stored *storedv1.File, seg *pendingSegment) error {
	for _, relative := range u.relatives {
		theirs := relative.files[stored.GetPath()]
		segment := theirs.segment(uint32(seg.Start / segmentSize))
		if segment == nil || !slices.Contains(seg.unread[:], true) {
			continue
		}
		shared := seg.pagesSharedWith(theirs)
		// An unchanged segment is taken whole, so that a large disk costs little more than a small one.
		if packs := relative.manifest.packsOf(segment); len(segment.GetPackUses()) == len(packs) && seg.isSameAs(theirs, shared) {
			if intact, err := u.inventory.AllIntact(ctx, packs); err != nil {
				return err
			} else if intact {
				u.listSegment(stored, &storedv1.Segment{Number: segment.GetNumber(), Recipe: segment.GetRecipe(), PackUses: segment.GetPackUses()}, packs)
				return nil
			}
		}
		if err := ignoreMissingOrDamaged(u.reuseSharedChunks(ctx, seg, relative.manifest, segment, shared)); err != nil {
			return err
		}
	}
	if err := u.uploadUnreadPages(seg); err != nil || len(seg.pieces) == 0 {
		return err
	}
	slices.SortFunc(seg.pieces, func(a, b piece) int { return cmp.Compare(a.offset, b.offset) })
	return u.addSegment(stored, seg.Start, seg.pieces)
}

// pagesSharedWith marks the pages for which a relative's file has the same blocks.
func (seg *pendingSegment) pagesSharedWith(theirs relativeFile) *[segmentPages]bool {
	// The partial last block of either file may hold different bytes for each, so it is left out.
	both := extent.Span{Start: seg.Start, End: min(seg.End, int64(theirs.GetSize())) / pageSize * pageSize}
	shared := new([segmentPages]bool)
	for _, span := range extent.Shared(seg.file, theirs.local, both) {
		start, end := (span.Start+pageSize-1)/pageSize*pageSize, span.End/pageSize*pageSize
		mark(seg.pagesIn(shared, start, max(start, end)), true)
	}
	return shared
}

// isSameAs reports whether neither file has any data in the segment but the shared pages.
func (seg *pendingSegment) isSameAs(theirs relativeFile, shared *[segmentPages]bool) bool {
	if len(seg.pieces) > 0 || seg.unread != *shared {
		return false
	}
	other := &pendingSegment{Span: extent.Span{Start: seg.Start, End: seg.Start + segmentSize}, file: theirs.local}
	data, err := extent.NextData(other.file, other.Start)
	if err == nil {
		_, err = other.markData(data)
	}
	return err == nil && other.unread == *shared
}

// reuseSharedChunks reuses a relative's chunks, without reading them, where both files share the
// same blocks.
func (u *upload) reuseSharedChunks(ctx context.Context, seg *pendingSegment, m *manifest, segment *storedv1.Segment, shared *[segmentPages]bool) error {
	// This also caches the indexes, so that chunks which moved or were rewritten are found.
	packs, err := u.inventory.Intact(ctx, m.packsOf(segment))
	if err != nil || !slices.Contains(shared[:], true) {
		return err
	}
	pieces, err := u.pieces(ctx, m, segment)
	if err != nil {
		return err
	}
	found, err := u.reader.Locate(ctx, idsOf(pieces), packs)
	if err != nil {
		return err
	}

	for _, p := range pieces {
		if p.offset >= seg.End {
			break
		}
		same, unread := seg.pagesIn(shared, p.offset, p.end()), seg.pagesIn(&seg.unread, p.offset, p.end())
		if location, ok := found[p.ID]; ok && p.end() <= seg.End && !slices.Contains(same, false) && !slices.Contains(unread, false) {
			p.Pack = location.Pack
			seg.pieces = append(seg.pieces, p)
			mark(unread, false)
		}
		mark(same, false)
	}
	// Shared pages that are in none of the relative's chunks hold only zeros.
	for page, zero := range shared {
		seg.unread[page] = seg.unread[page] && !zero
	}
	return nil
}

// uploadUnreadPages reads the unread pages, cuts them into chunks and uploads those.
func (u *upload) uploadUnreadPages(seg *pendingSegment) error {
	var chunks []chunker.Chunk
	free := u.window
	for page := 0; page < segmentPages; {
		if !seg.unread[page] {
			page++
			continue
		}
		last := page
		for last < segmentPages && seg.unread[last] && (last-page)*pageSize < len(free) {
			last++
		}
		start := seg.Start + int64(page)*pageSize
		data := free[:min(seg.Start+int64(last)*pageSize, seg.End)-start]
		var used int
		var err error
		u.run(1, func(int) {
			if _, err = seg.file.ReadAt(data, start); err == nil {
				chunks, used = chunker.Cut(chunks, data, start, last == segmentPages || !seg.unread[last])
			}
		})
		if err != nil {
			return fmt.Errorf("read %s: %w", seg.file.Name(), err)
		}
		pages := (used + pageSize - 1) / pageSize
		page, free = page+pages, free[pages*pageSize:]
		if len(free) < chunker.MaxSize {
			if err := u.addChunks(seg, chunks); err != nil {
				return err
			}
			chunks, free = chunks[:0], u.window
		}
	}
	return u.addChunks(seg, chunks)
}

func (u *upload) addChunks(seg *pendingSegment, chunks []chunker.Chunk) error {
	contents := make([][]byte, len(chunks))
	for i, chunk := range chunks {
		contents[i] = chunk.Data
	}
	refs, err := u.writer.Add(contents)
	for i, ref := range refs {
		seg.pieces = append(seg.pieces, piece{ref, chunks[i].Offset, int64(len(chunks[i].Data))})
	}
	return err
}
