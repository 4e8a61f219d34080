// Package archive turns a directory into a tar stream and back. It keeps modes,
// modification times, symbolic links, hard links and empty directories, and
// leaves out devices, pipes and sockets. An exact archive also keeps owners, set-id
// bits and extended attributes.
//
// All work is done on the calling goroutine, so a caller can run it on a locked thread
// that has another user's rights.
package archive

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"syscall"
)

// Pack writes dir to w, with names relative to dir. An unchanged directory
// always gives the same bytes.
func Pack(w io.Writer, dir string) error {
	info, err := os.Stat(dir)
	if err != nil {
		return err
	}
	if !info.IsDir() {
		return &fs.PathError{Op: "pack", Path: dir, Err: syscall.ENOTDIR}
	}
	return pack(w, packer{dir: dir}, info)
}

// UnixMode returns a local file's mode bits, as chmod takes them. Windows has none, so there
// every file becomes executable, for scripts to run, and writable only by its owner.
func UnixMode(info fs.FileInfo) int64 {
	if runtime.GOOS == "windows" {
		return int64(info.Mode().Perm())&0o755 | 0o111
	}
	return ModeBits(info.Mode())
}

// ModeBits returns a mode as chmod takes it.
func ModeBits(mode fs.FileMode) int64 {
	bits := int64(mode.Perm())
	for flag, bit := range specialBits {
		if mode&flag != 0 {
			bits |= bit
		}
	}
	return bits
}

var specialBits = map[fs.FileMode]int64{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000}

func pack(w io.Writer, p packer, info fs.FileInfo) error {
	p.tar, p.linked, p.buffer = tar.NewWriter(w), map[inode]string{}, make([]byte, bufferSize)
	if err := p.add(".", info); err != nil {
		return err
	}
	return p.tar.Close()
}

const bufferSize = 128 << 10

type inode struct{ device, number uint64 }

type packer struct {
	tar    *tar.Writer
	dir    string
	linked map[inode]string // the first name of each file that has several
	buffer []byte
	// annotate is set for an exact archive. It completes a header, or reports that the file
	// is on another mount.
	annotate func(header *tar.Header, source string, info fs.FileInfo) (otherMount bool, err error)
}

func (p *packer) add(name string, info fs.FileInfo) (err error) {
	header := &tar.Header{Name: name, Mode: UnixMode(info), ModTime: info.ModTime(), Format: tar.FormatPAX}
	source := p.dir
	if name != "." {
		source += string(filepath.Separator) + filepath.FromSlash(name)
	}
	var otherMount bool
	if p.annotate != nil {
		if otherMount, err = p.annotate(header, source, info); err != nil || otherMount && !info.IsDir() {
			return err
		}
	}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
		if err := p.tar.WriteHeader(header); err != nil || otherMount {
			return err
		}
		return p.addChildren(name, source)
	case fs.ModeSymlink:
		target, err := os.Readlink(source)
		if err != nil {
			return err
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, filepath.ToSlash(target)
		return p.tar.WriteHeader(header)
	case 0:
		if id, shared := hardLinked(info); shared {
			if first, ok := p.linked[id]; ok {
				header.Typeflag, header.Linkname = tar.TypeLink, first
				return p.tar.WriteHeader(header)
			}
			p.linked[id] = name
		}
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		return p.addFile(header, source)
	default:
		return nil
	}
}

func (p *packer) addChildren(name, source string) error {
	entries, err := os.ReadDir(source)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		info, err := entry.Info()
		if errors.Is(err, fs.ErrNotExist) {
			continue // removed since it was listed
		}
		if err != nil {
			return err
		}
		if err := p.add(path.Join(name, entry.Name()), info); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) addFile(header *tar.Header, source string) error {
	file, err := os.OpenFile(source, regularFileFlags, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := p.tar.WriteHeader(header); err != nil {
		return err
	}
	n, err := io.CopyBuffer(p.tar, io.LimitReader(file, header.Size), p.buffer)
	if err == nil && n < header.Size {
		return fmt.Errorf("%q shrank while it was read: try again once nothing writes to it", header.Name)
	}
	return err
}
