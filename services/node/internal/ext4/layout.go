package ext4

import (
	"bytes"
	"errors"
	"math"
	"math/bits"
	"os"
)

const (
	superblockOffset, superblockSize = 1024, 1024
	descriptorSize                   = 64
	blocksPerGroup                   = 8 * blockSize

	// The superblock's s_feature_incompat and s_feature_ro_compat, after MkfsOptions.
	incompatibleFeatures, readOnlyFeatures = 0x2c2, 0x46b

	// A group's flags say that one of its bitmaps has never been written.
	inodesUninitialised, blocksUninitialised = 1, 2
)

// The fields of a group's descriptor. The upper half of a block number or a checksum is 0x20 further on.
const (
	groupBlockBitmap, groupInodeBitmap, groupInodeTable = 0x0, 0x4, 0x8
	groupFreeBlocks, groupFreeInodes, groupDirectories  = 0xc, 0xe, 0x10
	groupFlags, groupUnusedInodes                       = 0x12, 0x1c
	groupBlockSum, groupInodeSum, groupSum              = 0x18, 0x1a, 0x1e

	upperHalf = 0x20
)

// layout is the superblock, the groups' descriptors and the bitmaps.
type layout struct {
	disk        *os.File
	diskSize    int64
	superblock  []byte
	descriptors []byte
	// seed begins every checksum but the superblock's.
	seed           uint32
	blockCount     uint64
	inodesPerGroup int

	used bitmap
	// inodes is how many are in use, from the first on, and directories how many of those each group has.
	inodes      int
	directories []uint16
}

type bitmap []byte

func (b bitmap) has(i uint64) bool { return b[i/8]&(1<<(i%8)) != 0 }

func (b bitmap) set(first, count uint64) {
	for i := first; i < first+count; i++ {
		b[i/8] |= 1 << (i % 8)
	}
}

func readLayout(disk *os.File) (*layout, error) {
	info, err := disk.Stat()
	if err != nil {
		return nil, err
	}
	super := make([]byte, superblockSize)
	if _, err := disk.ReadAt(super, superblockOffset); err != nil {
		return nil, err
	}
	if le.Uint32(super[0x60:]) != incompatibleFeatures || le.Uint32(super[0x64:]) != readOnlyFeatures || le.Uint32(super[0x20:]) != blocksPerGroup {
		return nil, errors.New("mkfs.ext4 did not make the kind of filesystem that it was asked for")
	}
	l := &layout{
		disk: disk, diskSize: info.Size(), superblock: super, seed: checksum(math.MaxUint32, super[0x68:0x78]), // s_uuid
		blockCount: uint64(le.Uint32(super[0x4:])) | uint64(le.Uint32(super[0x150:]))<<32, inodesPerGroup: int(le.Uint32(super[0x28:])),
	}
	groups := (l.blockCount + blocksPerGroup - 1) / blocksPerGroup
	l.descriptors, l.used, l.directories = make([]byte, groups*descriptorSize), make(bitmap, groups*blockSize), make([]uint16, groups)
	if _, err := disk.ReadAt(l.descriptors, blockSize); err != nil {
		return nil, err
	}
	for group := range l.directories {
		if d := l.descriptor(group); le.Uint16(d[groupFlags:])&blocksUninitialised != 0 {
			// Such a group has at most a copy of the superblock and the descriptors, at its start.
			l.blockBitmap(group).set(0, blocksPerGroup-uint64(le.Uint16(d[groupFreeBlocks:])))
		} else if _, err := disk.ReadAt(l.blockBitmap(group), offsetIn(d, groupBlockBitmap)); err != nil {
			return nil, err
		}
	}
	return l, errors.Join(l.free(rootNumber), l.free(firstNumber))
}

// free releases the blocks of one of the two directories that mkfs.ext4 makes.
func (l *layout) free(number uint32) error {
	var inode [inodeSize]byte
	if _, err := l.disk.ReadAt(inode[:], l.inodeOffset(number)); err != nil {
		return err
	}
	for _, e := range decodeLeaf(inode[inodeBlocks:]) {
		for block := e.start; block < e.end(); block++ {
			l.used[block/8] &^= 1 << (block % 8)
		}
	}
	return nil
}

func (l *layout) descriptor(group int) []byte {
	return l.descriptors[group*descriptorSize:][:descriptorSize]
}

func (l *layout) blockBitmap(group int) bitmap { return l.used[group*blockSize:][:blockSize] }

func (l *layout) inodeCount() int { return l.inodesPerGroup * len(l.directories) }

// offsetIn returns the position on the disk of the block that a descriptor's field names.
func offsetIn(descriptor []byte, field int) int64 {
	return (int64(le.Uint32(descriptor[field:])) | int64(le.Uint32(descriptor[field+upperHalf:]))<<32) * blockSize
}

func (l *layout) groupOf(number uint32) int { return int(number-1) / l.inodesPerGroup }

func (l *layout) inodeOffset(number uint32) int64 {
	return offsetIn(l.descriptor(l.groupOf(number)), groupInodeTable) + int64(int(number-1)%l.inodesPerGroup)*inodeSize
}

// write brings the bitmaps, the descriptors and the superblock up to date. Like the kernel, it
// leaves their backup copies alone.
func (l *layout) write() error {
	var freeBlocks uint64
	for group := range l.directories {
		if err := errors.Join(l.writeBlockBitmap(group), l.writeInodeBitmap(group)); err != nil {
			return err
		}
		d := l.descriptor(group)
		freeBlocks += uint64(le.Uint16(d[groupFreeBlocks:]))
		le.PutUint16(d[groupSum:], 0)
		le.PutUint16(d[groupSum:], uint16(checksum(checksum(l.seed, le.AppendUint32(nil, uint32(group))), d)))
	}
	super := l.superblock
	le.PutUint32(super[0xc:], uint32(freeBlocks))
	le.PutUint32(super[0x158:], uint32(freeBlocks>>32))
	le.PutUint32(super[0x10:], uint32(l.inodeCount()-l.inodes))
	le.PutUint32(super[0x3fc:], checksum(math.MaxUint32, super[:0x3fc]))
	// The first truncation drops the blocks that were parked past the filesystem's end.
	return errors.Join(l.writeAt(l.descriptors, blockSize), l.writeAt(super, superblockOffset),
		l.disk.Truncate(int64(l.blockCount)*blockSize), l.disk.Truncate(l.diskSize))
}

func (l *layout) writeBlockBitmap(group int) error {
	d, used, free := l.descriptor(group), l.blockBitmap(group), uint16(0)
	for _, b := range used {
		free += uint16(bits.OnesCount8(^b))
	}
	if le.Uint16(d[groupFlags:])&blocksUninitialised != 0 && free == le.Uint16(d[groupFreeBlocks:]) {
		return nil
	}
	le.PutUint16(d[groupFreeBlocks:], free)
	initialise(d, blocksUninitialised, groupBlockSum, checksum(l.seed, used))
	return l.writeAt(used, offsetIn(d, groupBlockBitmap))
}

func (l *layout) writeInodeBitmap(group int) error {
	count := min(l.inodes-group*l.inodesPerGroup, l.inodesPerGroup)
	if count <= 0 {
		return nil
	}
	// The bits past the group's last inode are set.
	d, used := l.descriptor(group), bitmap(bytes.Repeat([]byte{0xff}, blockSize))
	clear(used[:l.inodesPerGroup/8])
	used.set(0, uint64(count))
	le.PutUint16(d[groupFreeInodes:], uint16(l.inodesPerGroup-count))
	le.PutUint16(d[groupUnusedInodes:], uint16(l.inodesPerGroup-count))
	le.PutUint16(d[groupDirectories:], l.directories[group])
	initialise(d, inodesUninitialised, groupInodeSum, checksum(l.seed, used[:l.inodesPerGroup/8]))
	return l.writeAt(used, offsetIn(d, groupInodeBitmap))
}

// initialise records in a descriptor that a bitmap has been written.
func initialise(descriptor []byte, flag uint16, sumField int, sum uint32) {
	le.PutUint16(descriptor[groupFlags:], le.Uint16(descriptor[groupFlags:])&^flag)
	le.PutUint16(descriptor[sumField:], uint16(sum))
	le.PutUint16(descriptor[sumField+upperHalf:], uint16(sum>>16))
}

func (l *layout) writeAt(data []byte, offset int64) error {
	_, err := l.disk.WriteAt(data, offset)
	return err
}
