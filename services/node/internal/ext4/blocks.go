package ext4

import (
	"golang.org/x/sys/unix"
)

const (
	// runBytes is the most that is gathered for one write.
	runBytes = 1 << 20
	// writebackBytes is how much is written before the kernel is told to begin storing it, so that
	// little is left for the final sync.
	writebackBytes = 32 << 20
)

// run gathers writes that follow one another.
type run struct {
	offset int64
	data   []byte
}

func (r *run) add(l *layout, offset int64, data []byte) (err error) {
	if offset != r.offset+int64(len(r.data)) || len(r.data) >= runBytes {
		err, r.offset = r.flush(l), offset
	}
	r.data = append(r.data, data...)
	return err
}

func (r *run) flush(l *layout) error {
	err := l.writeAt(r.data, r.offset)
	r.offset, r.data = r.offset+int64(len(r.data)), r.data[:0]
	return err
}

// blocks hands out the free blocks in order, and writes them.
//
// Until keepOnly it never reuses one. Files that are removed later may thus fill the filesystem,
// and further blocks are then parked past its end, from where Close moves those that are needed.
type blocks struct {
	*layout
	next    uint64
	final   bool
	pending run
	written int
	scratch [blockSize]byte
}

func (b *blocks) allocate() (uint64, error) {
	for b.next < b.blockCount && b.used.has(b.next) {
		b.next++
	}
	switch {
	case b.final && b.next == b.blockCount:
		return 0, ErrFull
	case b.final:
		b.used.set(b.next, 1)
	case b.next == b.blockCount:
		b.next++ // With this gap, no extent is partly parked.
	}
	b.next++
	return b.next - 1, nil
}

func (b *blocks) put(number uint64, block []byte) error {
	if b.written += blockSize; b.written%writebackBytes == 0 {
		// This is only a hint. The sync reports any error.
		_ = unix.SyncFileRange(int(b.disk.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE)
	}
	return b.pending.add(b.layout, int64(number)*blockSize, block)
}

// add writes a new block, and returns its number.
func (b *blocks) add(block []byte) (uint64, error) {
	number, err := b.allocate()
	if err != nil {
		return 0, err
	}
	return number, b.put(number, block)
}

func (b *blocks) flush() error { return b.pending.flush(b.layout) }

func (b *blocks) isParked(e extent) bool { return e.start >= b.blockCount }

// keepOnly frees every block that has been handed out, except those of inodes. It erases them too,
// since a file may have been removed for being secret.
func (b *blocks) keepOnly(inodes []*Inode) error {
	if err := b.flush(); err != nil {
		return err
	}
	for _, inode := range inodes {
		for _, e := range inode.extents {
			if !b.isParked(e) {
				b.used.set(e.start, uint64(e.count))
			}
		}
	}
	for first, end := uint64(0), min(b.next, b.blockCount); first < end; first++ {
		start := first
		for first < end && !b.used.has(first) {
			first++
		}
		if first > start {
			err := unix.Fallocate(int(b.disk.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(start)*blockSize, int64(first-start)*blockSize)
			if err != nil {
				return err
			}
		}
	}
	b.next, b.final = 0, true
	return nil
}

// moveInside moves a file's parked blocks into the filesystem.
func (w *Writer) moveInside(file *Inode) error {
	// Blocks are handed out in order, so the parked ones are the last.
	inside := len(file.extents)
	for inside > 0 && w.blocks.isParked(file.extents[inside-1]) {
		inside--
	}
	parked, block := file.extents[inside:], w.blocks.scratch[:]
	file.extents = file.extents[:inside:inside]
	for _, e := range parked {
		for i := range uint32(e.count) {
			if _, err := w.layout.disk.ReadAt(block, int64(e.start+uint64(i))*blockSize); err != nil {
				return err
			}
			if err := w.appendBlock(file, e.index+i, block); err != nil {
				return err
			}
		}
	}
	return nil
}
