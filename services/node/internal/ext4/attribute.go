package ext4

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"strings"
)

const (
	attributeMagic = 0xea020000
	// The sizes of what comes before the entries in an inode and in a block, of an entry without
	// its name, and of the zeros after the last entry.
	inodeHeader, blockHeader, attributeHeader, terminator = 4, 32, 16, 4
)

// ext4 stores a number in place of the beginning of a name.
const (
	userIndex, accessACLIndex, defaultACLIndex, securityIndex = 1, 2, 3, 6
)

type attribute struct {
	index       byte
	name, value string
}

// HoldsAttribute reports whether a Writer takes an extended attribute: a user's, an ACL or a
// program's capabilities. The kernel or its security modules would act on others, in the host's mount.
func HoldsAttribute(name string) bool { return splitName(name).index != 0 }

func splitName(name string) attribute {
	switch name {
	case "system.posix_acl_access":
		return attribute{index: accessACLIndex}
	case "system.posix_acl_default":
		return attribute{index: defaultACLIndex}
	case "security.capability":
		return attribute{index: securityIndex, name: "capability"}
	}
	if rest, ok := strings.CutPrefix(name, "user."); ok && rest != "" && len(name) <= maxName && !strings.ContainsRune(name, 0) {
		return attribute{index: userIndex, name: rest}
	}
	return attribute{}
}

// writeAttributes puts attributes in the room that an inode has left, or else in a block, whose
// number it returns.
func (w *Writer) writeAttributes(room []byte, attributes map[string]string) (block uint64, err error) {
	if len(attributes) == 0 {
		return 0, nil
	}
	list, size := make([]attribute, 0, len(attributes)), terminator
	for name, value := range attributes {
		a, ok := splitName(name), true
		if a.value = value; a.index == accessACLIndex || a.index == defaultACLIndex {
			a.value, ok = storedACL([]byte(value))
		}
		if size += attributeHeader + padded(len(a.name)) + padded(len(a.value)); a.index == 0 || !ok {
			return 0, fmt.Errorf("the attribute %.300q: %w", name, ErrInvalid)
		}
		list = append(list, a)
	}
	slices.SortFunc(list, func(a, b attribute) int {
		return cmp.Or(cmp.Compare(a.index, b.index), cmp.Compare(len(a.name), len(b.name)), cmp.Compare(a.name, b.name))
	})
	if inodeHeader+size <= len(room) {
		le.PutUint32(room, attributeMagic)
		encodeAttributes(room[inodeHeader:], 0, list)
		return 0, nil
	}
	if blockHeader+size > blockSize {
		return 0, fmt.Errorf("a file's extended attributes take over %d bytes: %w", blockSize-blockHeader, ErrInvalid)
	}
	if block, err = w.blocks.allocate(); err != nil {
		return 0, err
	}
	data := make([]byte, blockSize)
	le.PutUint32(data, attributeMagic)
	le.PutUint32(data[0x4:], 1) // References.
	le.PutUint32(data[0x8:], 1) // Blocks.
	encodeAttributes(data, blockHeader, list)
	le.PutUint32(data[0x10:], checksum(checksum(w.layout.seed, le.AppendUint64(nil, block)), data))
	return block, w.blocks.put(block, data)
}

// encodeAttributes writes entries from an offset on, and their values from the end back.
func encodeAttributes(area []byte, offset int, list []attribute) {
	end := len(area)
	for _, a := range list {
		value := appendPadded(nil, a.value)
		end -= len(value)
		copy(area[end:], value)
		var hash uint32
		for _, c := range []byte(a.name) {
			hash = bits.RotateLeft32(hash, 5) ^ uint32(int8(c)) // Every e2fsck takes it as signed.
		}
		for word := range slices.Chunk(value, 4) {
			hash = bits.RotateLeft32(hash, 16) ^ le.Uint32(word)
		}
		entry := area[offset:]
		entry[0], entry[1] = byte(len(a.name)), a.index
		if len(value) > 0 {
			le.PutUint16(entry[0x2:], uint16(end))
		}
		le.PutUint32(entry[0x8:], uint32(len(a.value)))
		le.PutUint32(entry[0xc:], hash)
		copy(entry[attributeHeader:], a.name)
		offset += attributeHeader + padded(len(a.name))
	}
}

// The tags of an ACL's entries, in the order that they must have.
const (
	aclOwner, aclUser, aclOwningGroup, aclGroup, aclMask, aclOthers = 0x1, 0x2, 0x4, 0x8, 0x10, 0x20
)

// storedACL checks an ACL as the kernel would, and converts it from the form of setxattr, which is
// version 2, to ext4's version 1. That has an id only in the entries that name somebody.
func storedACL(acl []byte) (_ string, ok bool) {
	const header, entrySize, named, required = 4, 8, aclUser | aclGroup, aclOwner | aclOwningGroup | aclOthers
	if len(acl)%entrySize != header || le.Uint32(acl) != 2 {
		return "", false
	}
	stored := le.AppendUint32(nil, 1)
	var seen, previous uint16
	for entry := range slices.Chunk(acl[header:], entrySize) {
		tag, permissions := le.Uint16(entry), le.Uint16(entry[2:])
		if bits.OnesCount16(tag) != 1 || tag > aclOthers || tag < previous || tag&seen&^named != 0 || permissions > 0o7 {
			return "", false
		}
		if seen, previous = seen|tag, tag; tag&named == 0 {
			entry = entry[:4]
		}
		stored = append(stored, entry...)
	}
	return string(stored), seen&required == required && (seen&named == 0 || seen&aclMask != 0)
}
