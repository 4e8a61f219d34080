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

// draft is a segment being stored.
type draft struct {
	extent.Span
	file *os.File
	// unread marks the pages that are neither holes nor among the pieces.
	unread [segmentPages]bool
	pieces []piece
}

// touched returns the marks of the pages that a span reaches into.
func (d *draft) touched(marks *[segmentPages]bool, start, end int64) []bool {
	return marks[(max(start, d.Start)-d.Start)/pageSize : (min(end, d.End)-d.Start+pageSize-1)/pageSize]
}

func mark(pages []bool, value bool) {
	for i := range pages {
		pages[i] = value
	}
}

func (u *upload) sendFile(ctx context.Context, root *os.Root, stored *storedv1.File) error {
	file, err := root.Open(stored.GetPath())
	if err != nil {
		return err
	}
	defer file.Close()

	size := int64(stored.GetSize())
	data, err := extent.NextData(file, 0)
	for err == nil && data.Start < min(data.End, size) {
		start := data.Start / segmentSize * segmentSize
		d := &draft{Span: extent.Span{Start: start, End: min(start+segmentSize, size)}, file: file}
		if data, err = d.markData(data); err == nil {
			err = u.sendSegment(ctx, stored, d)
		}
	}
	return err
}

// markData begins at the segment's first data, and returns the first after it.
func (d *draft) markData(data extent.Span) (_ extent.Span, err error) {
	for err == nil && data.Start < min(data.End, d.End) {
		mark(d.touched(&d.unread, data.Start, data.End), true)
		if data.End > d.End {
			return extent.Span{Start: d.End, End: data.End}, nil
		}
		data, err = extent.NextData(d.file, data.End)
	}
	return data, err
}

func (u *upload) sendSegment(ctx context.Context, stored *storedv1.File, d *draft) error {
	for _, relative := range u.relatives {
		if err := unlessLost(u.inherit(ctx, d, relative.manifest, relative.files[stored.GetPath()])); err != nil {
			return err
		}
	}
	if err := u.readRest(d); err != nil || len(d.pieces) == 0 {
		return err
	}
	slices.SortFunc(d.pieces, func(a, b piece) int { return cmp.Compare(a.offset, b.offset) })
	return u.addSegment(stored, d.Start, d.pieces)
}

// inherit takes over, unread, a relative's chunks whose blocks the file shares.
func (u *upload) inherit(ctx context.Context, d *draft, m *manifest, theirs relativeFile) error {
	segment := theirs.segment(uint32(d.Start / segmentSize))
	if segment == nil || !slices.Contains(d.unread[:], true) {
		return nil
	}
	// This also brings the chunks into the catalog, for what moved or was rewritten.
	packs, err := u.stock.Sound(ctx, m.packsOf(segment))
	if err != nil {
		return err
	}
	// A block that either file ends in may mean different bytes to each.
	both := extent.Span{Start: d.Start, End: min(d.End, int64(theirs.GetSize())) / pageSize * pageSize}
	spans := extent.Shared(d.file, theirs.local, both)
	if len(spans) == 0 {
		return nil
	}
	var shared [segmentPages]bool
	for _, span := range spans {
		start, end := (span.Start+pageSize-1)/pageSize*pageSize, span.End/pageSize*pageSize
		mark(d.touched(&shared, start, max(start, end)), true)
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
		if p.offset >= d.End {
			break
		}
		same, unread := d.touched(&shared, p.offset, p.end()), d.touched(&d.unread, p.offset, p.end())
		if location, ok := found[p.ID]; ok && p.end() <= both.End && !slices.Contains(same, false) && !slices.Contains(unread, false) {
			p.Pack = location.Pack
			d.pieces = append(d.pieces, p)
			mark(unread, false)
		}
		mark(same, false)
	}
	// What is shared and in none of the relative's chunks is zeros.
	for page, zero := range shared {
		d.unread[page] = d.unread[page] && !zero
	}
	return nil
}

// readRest reads, cuts and stores the unread pages.
func (u *upload) readRest(d *draft) error {
	var chunks []chunker.Chunk
	free := u.window
	for page := 0; page < segmentPages; {
		if !d.unread[page] {
			page++
			continue
		}
		last := page
		for last < segmentPages && d.unread[last] && (last-page)*pageSize < len(free) {
			last++
		}
		start := d.Start + int64(page)*pageSize
		data := free[:min(d.Start+int64(last)*pageSize, d.End)-start]
		var used int
		var err error
		u.pace(1, func(int) {
			if _, err = d.file.ReadAt(data, start); err == nil {
				chunks, used = chunker.Cut(chunks, data, start, last == segmentPages || !d.unread[last])
			}
		})
		if err != nil {
			return fmt.Errorf("read %s: %w", d.file.Name(), err)
		}
		pages := (used + pageSize - 1) / pageSize
		page, free = page+pages, free[pages*pageSize:]
		if len(free) < chunker.MaxSize {
			if err := u.addChunks(d, chunks); err != nil {
				return err
			}
			chunks, free = chunks[:0], u.window
		}
	}
	return u.addChunks(d, chunks)
}

func (u *upload) addChunks(d *draft, chunks []chunker.Chunk) error {
	contents := make([][]byte, len(chunks))
	for i, chunk := range chunks {
		contents[i] = chunk.Data
	}
	refs, err := u.writer.Add(contents)
	for i, ref := range refs {
		d.pieces = append(d.pieces, piece{ref, chunks[i].Offset, int64(len(chunks[i].Data))})
	}
	return err
}
