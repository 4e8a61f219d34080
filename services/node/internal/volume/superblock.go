package volume

import (
	"encoding/binary"
	"os"
)

// CleanlyUnmounted reports whether the disk's ext4 superblock records an unmount, and no error.
func (i Image) CleanlyUnmounted() (bool, error) {
	// The offsets and flags are those of struct ext4_super_block.
	const (
		superblock, state, incompatibleFeatures = 1024, 0x3a, 0x60
		hasErrors, needsRecovery                = 0x2, 0x4
	)
	disk, err := os.Open(i.Disk())
	if err != nil {
		return false, err
	}
	defer disk.Close()
	var block [128]byte
	if _, err := disk.ReadAt(block[:], superblock); err != nil {
		return false, err
	}
	return binary.LittleEndian.Uint16(block[state:])&hasErrors == 0 && binary.LittleEndian.Uint32(block[incompatibleFeatures:])&needsRecovery == 0, nil
}
