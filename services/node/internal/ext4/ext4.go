// Package ext4 fills an empty filesystem that mkfs.ext4 has made, without mounting it. The files'
// content is written as it arrives, in long runs. Their names and inodes stay in memory until Close,
// so a file costs no system call, and no name ever reaches the host's kernel.
//
// Offsets are those of the structures in the kernel's Documentation/filesystems/ext4.
package ext4

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"maps"
	"math"
	"os"
	"slices"
	"syscall"
	"time"
)

const (
	blockSize = 4096
	inodeSize = 256

	rootNumber = 2
	// firstNumber is the first inode that is not reserved. mkfs.ext4 gives it to lost+found.
	firstNumber = 11
	lostFound   = "lost+found"
)

// MkfsOptions make the kind of filesystem that a Writer needs, whatever the host's defaults are.
var MkfsOptions = []string{
	"-b", "4096", "-I", "256", "-O",
	"none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg,sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum",
}

var (
	// ErrFull means that the files need more blocks or inodes than the filesystem has.
	ErrFull = errors.New("the files do not fit")
	// ErrInvalid marks a file that ext4 cannot hold.
	ErrInvalid = errors.New("ext4 cannot hold it")
)

// Writer fills one filesystem.
type Writer struct {
	// Root is the top directory. Whatever cannot be reached from it at Close is left out.
	Root *Inode

	layout *layout
	blocks *blocks
}

// NewWriter begins to fill disk, which must be as mkfs.ext4 left it with MkfsOptions.
func NewWriter(disk *os.File) (*Writer, error) {
	l, err := readLayout(disk)
	if err != nil {
		return nil, err
	}
	return &Writer{Root: NewDirectory(0o755), layout: l, blocks: &blocks{layout: l}}, nil
}

// WriteContent gives a new regular file its content. Blocks of zeros become holes.
func (w *Writer) WriteContent(file *Inode, content io.Reader, size int64) error {
	if size > math.MaxUint32*blockSize {
		return ErrFull
	}
	file.size = uint64(size)
	block := w.blocks.scratch[:]
	for index := uint32(0); size > 0; index, size = index+1, size-blockSize {
		n, err := io.ReadFull(content, block[:min(size, blockSize)])
		if err != nil {
			return err
		}
		if clear(block[n:]); !bytes.Equal(block, zeros[:]) {
			if err := w.appendBlock(file, index, block); err != nil {
				return err
			}
		}
	}
	return nil
}

var zeros [blockSize]byte

// Close writes the directories and inodes, and erases the content of the files that were left out.
// It does not sync or close the disk.
func (w *Writer) Close() error {
	if found := w.Root.Entries[lostFound]; found == nil || !found.IsDir() {
		w.Root.Entries[lostFound] = NewDirectory(0o700)
	}
	inodes := w.number()
	if len(inodes)-1+firstNumber-1 > w.layout.inodeCount() {
		return ErrFull
	}
	if err := w.blocks.keepOnly(inodes); err != nil {
		return err
	}
	table := inodeTable{layout: w.layout}
	for _, inode := range inodes {
		if err := w.moveInside(inode); err != nil {
			return err
		}
		encoded, err := w.encode(inode)
		if err == nil {
			err = table.add(inode, encoded)
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(table.flush(), w.blocks.flush(), w.layout.write())
}

// number counts each inode's links, and returns the inodes in the order of their new numbers.
// Those of one directory are neighbours.
func (w *Writer) number() []*Inode {
	w.Root.number, w.Root.parent, w.Root.links = rootNumber, rootNumber, 1
	inodes := []*Inode{w.Root}
	for i := 0; i < len(inodes); i++ {
		dir := inodes[i]
		if !dir.IsDir() {
			continue
		}
		dir.links++ // "."
		for _, name := range slices.Sorted(maps.Keys(dir.Entries)) {
			entry := dir.Entries[name]
			if entry.links++; entry.IsDir() {
				dir.links++ // Its "..".
			}
			if entry.number == 0 {
				entry.number, entry.parent = uint32(firstNumber+len(inodes)-1), dir.number
				inodes = append(inodes, entry)
			}
		}
	}
	return inodes
}

// Inode is a regular file, a directory, a symbolic link or a pipe.
type Inode struct {
	// Mode has the type and the permission bits, as stat gives them.
	Mode     uint16
	UID, GID uint32
	Modified time.Time
	// Attributes are the extended attributes, as getxattr gives them. See HoldsAttribute.
	Attributes map[string]string
	// Entries are a directory's. A directory must be the entry of only one other.
	Entries map[string]*Inode
	// Target is a symbolic link's.
	Target string

	size                  uint64
	extents               []extent
	number, parent, links uint32
}

// NewDirectory returns an empty directory that root owns.
func NewDirectory(permissions uint16) *Inode {
	return &Inode{Mode: syscall.S_IFDIR | permissions, Modified: time.Now(), Entries: map[string]*Inode{}}
}

// IsDir reports whether the inode is a directory.
func (i *Inode) IsDir() bool { return i.Mode&syscall.S_IFMT == syscall.S_IFDIR }

// IsSymlink reports whether the inode is a symbolic link.
func (i *Inode) IsSymlink() bool { return i.Mode&syscall.S_IFMT == syscall.S_IFLNK }

// Extents is how many runs of blocks the inode has so far.
func (i *Inode) Extents() int { return len(i.extents) }

var (
	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// checksum continues a CRC32C, which ext4 does not invert before and after as Go does.
func checksum(seed uint32, data []byte) uint32 { return ^crc32.Update(^seed, castagnoli, data) }
