package ext4

import "slices"

const (
	extentMagic = 0xf30a
	// The header of a node of the extent tree has the size of an entry.
	entrySize = 12
	// maxExtent is the most blocks in one extent.
	maxExtent = 32768

	entriesInInode = 4
	entriesInBlock = (blockSize - entrySize) / entrySize
)

// extent maps count blocks of a file, from index on, to the disk's from start on. In the tree's
// upper levels, start is the node below.
type extent struct {
	start uint64
	index uint32
	count uint16
}

func (e extent) end() uint64 { return e.start + uint64(e.count) }

// appendBlock writes the block with an index that is past an inode's others.
func (w *Writer) appendBlock(inode *Inode, index uint32, block []byte) error {
	number, err := w.blocks.add(block)
	if err != nil {
		return err
	}
	if n := len(inode.extents); n > 0 {
		if last := &inode.extents[n-1]; last.end() == number && last.index+uint32(last.count) == index && last.count < maxExtent {
			last.count++
			return nil
		}
	}
	inode.extents = append(inode.extents, extent{number, index, 1})
	return nil
}

// writeExtents writes an extent tree from its leaves up, until a level fits in root. It returns
// how many blocks the tree and its extents take.
func (w *Writer) writeExtents(root []byte, level []extent, seed uint32) (blocks uint64, _ error) {
	for _, e := range level {
		blocks += uint64(e.count)
	}
	var depth uint16
	for ; len(level) > entriesInInode; depth++ {
		var above []extent
		for entries := range slices.Chunk(level, entriesInBlock) {
			const tail = entrySize + entriesInBlock*entrySize
			node := make([]byte, blockSize)
			encodeNode(node, entries, entriesInBlock, depth)
			le.PutUint32(node[tail:], checksum(seed, node[:tail]))
			number, err := w.blocks.add(node)
			if err != nil {
				return 0, err
			}
			above, blocks = append(above, extent{start: number, index: entries[0].index}), blocks+1
		}
		level = above
	}
	encodeNode(root, level, entriesInInode, depth)
	return blocks, nil
}

func encodeNode(node []byte, entries []extent, capacity, depth uint16) {
	for i, field := range []uint16{extentMagic, uint16(len(entries)), capacity, depth} {
		le.PutUint16(node[2*i:], field)
	}
	for i, e := range entries {
		entry := node[(i+1)*entrySize:]
		le.PutUint32(entry, e.index)
		if depth == 0 {
			le.PutUint16(entry[4:], e.count)
			le.PutUint16(entry[6:], uint16(e.start>>32))
			le.PutUint32(entry[8:], uint32(e.start))
		} else {
			le.PutUint32(entry[4:], uint32(e.start))
			le.PutUint16(entry[8:], uint16(e.start>>32))
		}
	}
}

func decodeLeaf(node []byte) (entries []extent) {
	for i := range int(le.Uint16(node[2:])) {
		entry := node[(i+1)*entrySize:]
		entries = append(entries, extent{uint64(le.Uint16(entry[6:]))<<32 | uint64(le.Uint32(entry[8:])), le.Uint32(entry), le.Uint16(entry[4:])})
	}
	return entries
}
