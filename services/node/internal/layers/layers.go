// Package layers applies an image's layers, which may be hostile, to a new disk. Names are
// resolved in a tree in memory, so none can lead to a file of the node's.
package layers

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/services/node/internal/ext4"
)

const (
	maxLayers = 256
	// entryBytes is the overhead counted for each entry, because ext4 gives it a block.
	entryBytes = 4 * units.KiB
	// spaceCheckBytes is how much is written between checks of the node's free space.
	spaceCheckBytes = 64 * units.MiB

	// maxMemory limits the tree. It is enough for about three million files.
	maxMemory = units.GiB
	// The approximate memory of an entry, an attribute and an extent, without their text.
	entryMemory, attributeMemory, extentMemory = 320, 320, 32

	xattrPrefix = "SCHILY.xattr."

	whiteoutPrefix = ".wh."
	// aufsPrefix begins the names that AUFS keeps for itself. OCI has adopted only opaqueMarker.
	aufsPrefix   = ".wh..wh."
	opaqueMarker = aufsPrefix + ".opq"
	aufsLinks    = aufsPrefix + "plnk"
)

// Tree is the files of the layers that have been applied.
type Tree struct {
	disk       *ext4.Writer
	checkSpace func() error
	layers     int
	// fresh has the entries that the current layer has made or passed through.
	fresh map[entry]bool

	bytes, limit, memory uint64
	uncheckedBytes       int
}

// NewTree begins the tree of a disk of a size, with the directories that every sandbox needs.
// Layers replace and remove files, so together they may hold twice that size.
func NewTree(disk *ext4.Writer, workdir string, diskBytes uint64, checkSpace func() error) (*Tree, error) {
	t := &Tree{disk: disk, checkSpace: checkSpace, fresh: map[entry]bool{}, limit: 2 * diskBytes}
	for name, mode := range map[string]uint16{"dev": 0o755, "etc": 0o755, "proc": 0o555, "sys": 0o555, "tmp": 0o1777} {
		disk.Root.Entries[name] = ext4.NewDirectory(mode)
	}
	if _, err := t.directory(path.Clean("/"+workdir), true); err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "the working directory cannot be made: %v", err)
	}
	return t, checkSpace()
}

// Apply unpacks a tar archive over the tree.
func (t *Tree) Apply(layer io.Reader) error {
	if t.layers++; t.layers > maxLayers {
		return status.Errorf(codes.InvalidArgument, "the image has more than %d layers", maxLayers)
	}
	clear(t.fresh)
	err := t.apply(layer)
	if _, known := status.FromError(err); known || errors.Is(err, syscall.ENOSPC) {
		return err
	}
	return status.Errorf(codes.InvalidArgument, "layer %d of the image cannot be unpacked: %.500v", t.layers, err)
}

func (t *Tree) apply(layer io.Reader) error {
	for in := tar.NewReader(layer); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			// Some programs pad an archive's end.
			if padding, err := io.CopyN(io.Discard, layer, spaceCheckBytes); !errors.Is(err, io.EOF) {
				return cmp.Or(err, status.Errorf(codes.InvalidArgument, "layer %d has over %d bytes after its end", t.layers, padding))
			}
			return nil
		}
		if err != nil {
			return err
		}
		if header.Size < 0 || len(header.Name) > syscall.PathMax || len(header.Linkname) > syscall.PathMax || strings.Contains(header.Name+header.Linkname, aufsLinks) {
			return fmt.Errorf("%.200q has a negative size, too long a name, or is a link of AUFS", header.Name)
		}
		size := entryBytes + uint64(header.Size)
		for key, value := range header.PAXRecords {
			size += uint64(len(key) + len(value))
		}
		if err := t.charge(size, 0); err != nil {
			return err
		}
		if err := t.add(header, checkedReader{t, in}); err != nil {
			if _, known := status.FromError(err); known {
				return err
			}
			return fmt.Errorf("%.200q: %w", header.Name, err)
		}
	}
}

// charge counts what an entry takes on the disk and in memory against their limits.
func (t *Tree) charge(bytes uint64, memory int) error {
	if t.bytes += bytes; t.bytes > t.limit {
		return status.Errorf(codes.InvalidArgument, "the image's layers hold over %s, twice its disk: ask for a larger disk", units.BytesSize(float64(t.limit)))
	}
	if t.memory += uint64(memory); t.memory > maxMemory {
		return status.Errorf(codes.InvalidArgument, "the image has too many files: their names and attributes take over %s", units.BytesSize(maxMemory))
	}
	return nil
}

func (t *Tree) add(header *tar.Header, content io.Reader) error {
	name := path.Clean(strings.TrimLeft(header.Name, "/"))
	switch kind := header.Typeflag; {
	case kind == tar.TypeChar, kind == tar.TypeBlock, kind == tar.TypeXGlobalHeader:
		return nil
	case name == ".", strings.HasPrefix(name, aufsPrefix) && name != opaqueMarker:
		return nil
	case !filepath.IsLocal(name):
		return errors.New("it leads outside the image")
	}
	parent, name := path.Split(name)
	dir, err := t.directory(parent, true)
	if err != nil {
		return err
	}
	if name == opaqueMarker {
		t.hideLowerLayers(dir)
		return nil
	}
	if hidden, ok := strings.CutPrefix(name, whiteoutPrefix); ok {
		delete(dir.Entries, hidden)
		return nil
	}
	inode, err := t.inodeFor(header, dir.Entries[name], content)
	if err != nil {
		return err
	}
	return cmp.Or(t.describe(inode, header), t.link(dir, name, inode))
}

// inodeFor returns the inode of an entry that replaces old, which may be nil.
func (t *Tree) inodeFor(header *tar.Header, old *ext4.Inode, content io.Reader) (*ext4.Inode, error) {
	switch header.Typeflag {
	case tar.TypeDir:
		if old != nil && old.IsDir() {
			return old, nil
		}
		return ext4.NewDirectory(0), nil
	case tar.TypeReg, tar.TypeGNUSparse:
		file := &ext4.Inode{Mode: syscall.S_IFREG}
		if err := t.disk.WriteContent(file, content, header.Size); err != nil {
			return nil, err
		}
		return file, t.charge(0, file.Extents()*extentMemory)
	case tar.TypeSymlink:
		return &ext4.Inode{Mode: syscall.S_IFLNK | 0o777, Target: strings.Clone(header.Linkname)}, t.charge(0, len(header.Linkname))
	case tar.TypeFifo:
		return &ext4.Inode{Mode: syscall.S_IFIFO}, nil
	case tar.TypeLink:
		parent, name := path.Split(path.Clean("/" + header.Linkname))
		dir, err := t.directory(parent, false)
		if err != nil || dir.Entries[name] == nil || dir.Entries[name].IsDir() {
			return nil, fmt.Errorf("it is a hard link to %.200q, which is missing or is a directory", header.Linkname)
		}
		return dir.Entries[name], nil
	default:
		return nil, fmt.Errorf("its type, %q, is unknown", header.Typeflag)
	}
}

// describe gives an inode a header's owner, time, mode and extended attributes.
func (t *Tree) describe(inode *ext4.Inode, header *tar.Header) error {
	if min(header.Uid, header.Gid) < 0 || max(header.Uid, header.Gid) >= math.MaxUint32 {
		return errors.New("its owner or group is out of range")
	}
	inode.UID, inode.GID, inode.Modified = uint32(header.Uid), uint32(header.Gid), header.ModTime
	if inode.IsSymlink() {
		return nil
	}
	inode.Mode = inode.Mode&syscall.S_IFMT | uint16(header.Mode&0o7777)
	for key, value := range header.PAXRecords {
		if name, ok := strings.CutPrefix(key, xattrPrefix); ok && ext4.HoldsAttribute(name) {
			if inode.Attributes == nil {
				inode.Attributes = map[string]string{}
			}
			// The copies let go of the header, which may have a megabyte.
			inode.Attributes[strings.Clone(name)] = strings.Clone(value)
			if err := t.charge(0, attributeMemory+len(name)+len(value)); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkedReader checks the node's free space now and then.
type checkedReader struct {
	tree *Tree
	from io.Reader
}

func (r checkedReader) Read(p []byte) (int, error) {
	// A short read is a file's last block.
	if r.tree.uncheckedBytes += max(len(p), entryBytes); r.tree.uncheckedBytes >= spaceCheckBytes {
		if err := r.tree.checkSpace(); err != nil {
			return 0, err
		}
		r.tree.uncheckedBytes = 0
	}
	return r.from.Read(p)
}
