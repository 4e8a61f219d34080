package filewrite

import (
	"io"
	"io/fs"
	"math"
	"os"
)

// BufferSize is how much of a file is worth moving at a time.
const BufferSize = 512 << 10

// Overwrite gives target the content of staged, in place, and waits until it is on the disk. The
// caller should have made sure of CheckRoom.
func Overwrite(target, staged *os.File) error {
	if err := target.Truncate(0); err != nil {
		return err
	}
	if err := Copy(target, io.NewSectionReader(staged, 0, math.MaxInt64), make([]byte, BufferSize)); err != nil {
		return err
	}
	return target.Sync()
}

// IsProgram reports whether a file is an executable or a shared library. Overwriting one in place
// would crash the processes that run it.
func IsProgram(file *os.File) bool {
	var magic [4]byte
	_, _ = file.ReadAt(magic[:], 0) // A shorter file is none.
	return string(magic[:]) == "\x7fELF"
}

type fileID struct{ device, inode uint64 }

// Overwritten remembers the files with several names that the copy of one folder has overwritten. The
// folder may have other content for the next of those names, which must then become a file of its own.
type Overwritten map[fileID]bool

// Add reports whether a file can be overwritten, which it can only once.
func (o Overwritten) Add(info fs.FileInfo) bool {
	if !HasOtherNames(info) {
		return true
	}
	first := !o[idOf(info)]
	o[idOf(info)] = true
	return first
}
