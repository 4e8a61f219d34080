// Package archive turns a directory into a tar stream and back. It keeps modes,
// modification times, symbolic links, hard links and empty directories, and
// leaves out devices, pipes and sockets. An exact archive also keeps owners, set-id
// bits and extended attributes.
//
// All work is done on the calling goroutine, so a caller may hold a thread with
// another user's rights.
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
	"syscall"
)

// Pack writes dir to w, with names relative to dir. An unchanged directory
// gives the same bytes again.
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

// PackExact writes an exact archive of a directory or a file, which is named "." in it.
// Of other mounts, it holds only the directories that they are on.
func PackExact(w io.Writer, name string) error {
	name, err := filepath.EvalSymlinks(name)
	if err != nil {
		return err
	}
	info, err := os.Stat(name)
	if err != nil {
		return err
	}
	return pack(w, packer{dir: name, exact: info.Sys().(*syscall.Stat_t)}, info)
}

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
	// exact describes the top of an exact archive.
	exact *syscall.Stat_t
}

func (p *packer) add(name string, info fs.FileInfo) error {
	stat := info.Sys().(*syscall.Stat_t)
	header := &tar.Header{Name: name, Mode: int64(stat.Mode & 0o7777), ModTime: info.ModTime(), Format: tar.FormatPAX}
	source := p.dir
	if name != "." {
		source += string(filepath.Separator) + name
	}
	foreign := p.exact != nil && stat.Dev != p.exact.Dev
	if foreign && !info.IsDir() {
		return nil
	}
	if p.exact != nil && !foreign {
		if err := describeExactly(header, source, stat); err != nil {
			return err
		}
	}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
		if err := p.tar.WriteHeader(header); err != nil || foreign {
			return err
		}
		return p.addChildren(name, source)
	case fs.ModeSymlink:
		target, err := os.Readlink(source)
		if err != nil {
			return err
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, target
		return p.tar.WriteHeader(header)
	case 0:
		if stat.Nlink > 1 {
			id := inode{uint64(stat.Dev), stat.Ino} //nolint:unconvert // Dev's type differs between systems.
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
	// The flags guard against the file having been swapped for a pipe or a link.
	file, err := os.OpenFile(source, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOFOLLOW, 0)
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
