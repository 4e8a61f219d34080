// Package extent asks the filesystem which parts of a file need not be read.
package extent

import (
	"errors"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Span is the bytes of a file from Start up to End.
type Span struct {
	Start, End int64
}

// NextData returns the first span of data at or after offset, or an empty span if only holes
// follow.
func NextData(file *os.File, offset int64) (Span, error) {
	start, err := file.Seek(offset, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return Span{}, nil
	}
	if err != nil {
		return Span{}, err
	}
	end, err := file.Seek(start, unix.SEEK_HOLE)
	return Span{start, end}, err
}

// Shared returns the parts of within where two files use the same blocks of one btrfs filesystem.
// It omits any part that it cannot be sure of. The files must not be changing. They may be
// deleted, since open files keep their blocks.
func Shared(a, b *os.File, within Span) []Span {
	if id := filesystem(a); id == [16]byte{} || id != filesystem(b) {
		return nil
	}
	// Check without syncing first, to avoid flushing a new file that shares nothing.
	if len(sharedExtents(a, within, 0)) == 0 {
		return nil
	}
	// Until it is flushed, a range that was overwritten shows its old extent.
	inA := sharedExtents(a, within, fiemapSync)
	inB := sharedExtents(b, within, fiemapSync)
	// If a's blocks were moved meanwhile, b may now use their old addresses.
	if !slices.Equal(inA, sharedExtents(a, within, 0)) {
		return nil
	}

	var spans []Span
	for len(inA) > 0 && len(inB) > 0 {
		x, y := inA[0], inB[0]
		if both := (Span{max(x.Start, y.Start), min(x.End, y.End)}); both.Start < both.End && x.shift == y.shift {
			spans = append(spans, both)
		}
		if x.End <= y.End {
			inA = inA[1:]
		} else {
			inB = inB[1:]
		}
	}
	return spans
}

// From linux/fiemap.h and linux/btrfs.h.
const (
	ioctlFiemap      = 0xc020660b
	ioctlBtrfsFSInfo = 0x8400941f

	fiemapSync   = 0x1
	extentLast   = 0x1
	extentShared = 0x2000
)

type fiemap struct {
	start, length           uint64
	flags, mapped, count, _ uint32
	extents                 [256]struct {
		logical, physical, length uint64
		_                         [2]uint64
		flags                     uint32
		_                         [3]uint32
	}
}

type btrfsFSInfo struct {
	_    [2]uint64
	fsid [16]byte
	_    [992]byte
}

// mapping is a span whose blocks lie shift bytes further on in the filesystem.
type mapping struct {
	Span
	shift int64
}

func sharedExtents(file *os.File, within Span, flags uint32) []mapping {
	var found []mapping
	request := new(fiemap)
	for at := within.Start; at < within.End; {
		request.start, request.length = uint64(at), uint64(within.End-at)
		request.flags, request.count = flags, uint32(len(request.extents))
		if !ioctl(file, ioctlFiemap, unsafe.Pointer(request)) {
			return nil
		}
		for _, e := range request.extents[:request.mapped] {
			span := Span{max(at, int64(e.logical)), min(within.End, int64(e.logical+e.length))}
			// With any other flag (compressed, inline, unwritten, delayed) the
			// address does not say which bytes are meant.
			if e.flags&^extentLast == extentShared {
				found = append(found, mapping{span, int64(e.physical - e.logical)})
			}
			at = span.End
		}
		if request.mapped < request.count {
			break
		}
	}
	return found
}

// filesystem returns the id of the file's btrfs filesystem, or zero on any other. Device numbers
// would not work, because each subvolume has its own.
func filesystem(file *os.File) [16]byte {
	info := new(btrfsFSInfo)
	if !ioctl(file, ioctlBtrfsFSInfo, unsafe.Pointer(info)) {
		return [16]byte{}
	}
	return info.fsid
}

func ioctl(file *os.File, request uintptr, argument unsafe.Pointer) bool {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), request, uintptr(argument))
	return errno == 0
}
