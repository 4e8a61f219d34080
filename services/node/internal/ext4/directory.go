package ext4

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
)

const (
	maxName = 255
	// direntHeader is what a directory's entry has before its name.
	direntHeader = 8
	// directoryTail is where a block's checksum is kept, in an entry of the type tailType.
	directoryTail, tailType = blockSize - 12, 0xde
)

var entryTypes = map[uint16]byte{syscall.S_IFREG: 1, syscall.S_IFDIR: 2, syscall.S_IFIFO: 5, syscall.S_IFLNK: 7}

// writeDirectory writes a directory as a plain list, as mkfs.ext4 -d does.
func (w *Writer) writeDirectory(dir *Inode, seed uint32) error {
	b := directoryBlock{data: w.blocks.scratch[:0]}
	flush := func() error {
		index := uint32(dir.size / blockSize)
		dir.size += blockSize
		return w.appendBlock(dir, index, b.finish(seed))
	}
	b.add(".", dir.number, dir.Mode)
	b.add("..", dir.parent, dir.Mode)
	for _, name := range slices.Sorted(maps.Keys(dir.Entries)) {
		if name == "" || name == "." || name == ".." || len(name) > maxName || strings.ContainsAny(name, "/\x00") {
			return fmt.Errorf("the name %.300q: %w", name, ErrInvalid)
		}
		if len(b.data)+direntHeader+padded(len(name)) > directoryTail {
			if err := flush(); err != nil {
				return err
			}
		}
		b.add(name, dir.Entries[name].number, dir.Entries[name].Mode)
	}
	return flush()
}

type directoryBlock struct {
	data []byte
	// last is the offset of the last entry.
	last int
}

func (b *directoryBlock) add(name string, number uint32, mode uint16) {
	b.last = len(b.data)
	b.data = le.AppendUint16(le.AppendUint32(b.data, number), uint16(direntHeader+padded(len(name))))
	b.data = appendPadded(append(b.data, byte(len(name)), entryTypes[mode&syscall.S_IFMT]), name)
}

// finish returns the block, which is valid until the next add.
func (b *directoryBlock) finish(seed uint32) []byte {
	le.PutUint16(b.data[b.last+4:], uint16(directoryTail-b.last)) // The last entry takes the rest.
	b.data = append(b.data, zeros[len(b.data):]...)
	block := b.data
	le.PutUint16(block[directoryTail+4:], blockSize-directoryTail)
	block[directoryTail+7] = tailType
	le.PutUint32(block[directoryTail+8:], checksum(seed, block[:directoryTail]))
	b.data = block[:0]
	return block
}

// padded rounds a size up to whole 32-bit words.
func padded(size int) int { return (size + 3) &^ 3 }

func appendPadded(to []byte, text string) []byte {
	return append(append(to, text...), zeros[:padded(len(text))-len(text)]...)
}
