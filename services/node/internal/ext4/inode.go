package ext4

import (
	"fmt"
	"strings"
	"syscall"
)

const (
	// inodeBlocks is the offset of i_block: the extent tree's root, or a short link's target.
	inodeBlocks, inodeBlocksSize = 0x28, 60
	// inodeFields is where an inode's fields end, and its extended attributes begin.
	inodeFields = 0xa0
	usesExtents = 0x80000
	sectorSize  = 512

	maxLinks = 65000
	// maxTime is in the year 2242. e2fsck takes much later times for damage.
	maxTime = 1 << 33
)

// encode writes the blocks that an inode still lacks, and returns the inode as it is stored.
func (w *Writer) encode(inode *Inode) ([]byte, error) {
	// Its checksums begin with its number and its generation, which is zero.
	seed := checksum(w.layout.seed, le.AppendUint64(nil, uint64(inode.number)))
	raw := make([]byte, inodeSize)
	blocks, err := w.encodeContent(raw, inode, seed)
	if err != nil {
		return nil, err
	}
	attributeBlock, err := w.writeAttributes(raw[inodeFields:], inode.Attributes)
	if err != nil {
		return nil, err
	}
	if attributeBlock != 0 {
		blocks++
	}
	links := inode.links
	if links > maxLinks {
		if links = 1; !inode.IsDir() { // For a directory, 1 means that they are not counted.
			return nil, fmt.Errorf("a file has over %d names: %w", maxLinks, ErrInvalid)
		}
	}
	sectors := blocks * (blockSize / sectorSize)
	for _, field := range []struct{ offset, value uint32 }{
		{0x0, uint32(inode.Mode)}, {0x1a, links}, {0x80, inodeFields - 0x80},
		{0x2, inode.UID}, {0x78, inode.UID >> 16}, {0x18, inode.GID}, {0x7a, inode.GID >> 16},
		{0x74, uint32(sectors >> 32)}, {0x76, uint32(attributeBlock >> 32)},
	} {
		le.PutUint16(raw[field.offset:], uint16(field.value))
	}
	le.PutUint32(raw[0x4:], uint32(inode.size))
	le.PutUint32(raw[0x6c:], uint32(inode.size>>32))
	le.PutUint32(raw[0x1c:], uint32(sectors))
	le.PutUint32(raw[0x68:], uint32(attributeBlock))

	// The times of access, change, modification and creation. Each has a second field, for the
	// nanoseconds and for the seconds that overflow a signed 32-bit number.
	seconds := min(max(inode.Modified.Unix(), 0), maxTime)
	extra := uint32(inode.Modified.Nanosecond())<<2 | uint32((seconds-int64(int32(seconds)))>>32)
	for _, offsets := range [][2]int{{0x8, 0x8c}, {0xc, 0x84}, {0x10, 0x88}, {0x90, 0x94}} {
		le.PutUint32(raw[offsets[0]:], uint32(seconds))
		le.PutUint32(raw[offsets[1]:], extra)
	}
	sum := checksum(seed, raw)
	le.PutUint16(raw[0x7c:], uint16(sum))
	le.PutUint16(raw[0x82:], uint16(sum>>16))
	return raw, nil
}

// encodeContent fills in where an inode's content is, and returns how many blocks that takes.
func (w *Writer) encodeContent(raw []byte, inode *Inode, seed uint32) (blocks uint64, err error) {
	switch target := inode.Target; inode.Mode & syscall.S_IFMT {
	case syscall.S_IFREG:
	case syscall.S_IFIFO:
		return 0, nil
	case syscall.S_IFDIR:
		err = w.writeDirectory(inode, seed)
	case syscall.S_IFLNK:
		if target == "" || len(target) >= blockSize || strings.ContainsRune(target, 0) {
			return 0, fmt.Errorf("a link to %.200q: %w", target, ErrInvalid)
		}
		if inode.size = uint64(len(target)); len(target) < inodeBlocksSize {
			copy(raw[inodeBlocks:], target)
			return 0, nil
		}
		err = w.appendBlock(inode, 0, append([]byte(target), zeros[len(target):]...))
	default:
		err = fmt.Errorf("a file of mode %o: %w", inode.Mode, ErrInvalid)
	}
	if err != nil {
		return 0, err
	}
	le.PutUint32(raw[0x20:], usesExtents)
	return w.writeExtents(raw[inodeBlocks:], inode.extents, seed)
}

// inodeTable writes inodes, which come in the order of their numbers.
type inodeTable struct {
	*layout
	pending run
}

func (t *inodeTable) add(inode *Inode, encoded []byte) error {
	if t.inodes = int(inode.number); inode.IsDir() {
		t.directories[t.groupOf(inode.number)]++
	}
	return t.pending.add(t.layout, t.inodeOffset(inode.number), encoded)
}

func (t *inodeTable) flush() error { return t.pending.flush(t.layout) }
