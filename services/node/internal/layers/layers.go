// Package layers unpacks an image's layers, which may be hostile, into a tree.
package layers

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/docker/go-units"
	archive "github.com/moby/go-archive"
	"github.com/moby/go-archive/chrootarchive"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	maxLayers = 256
	// entryBytes is the overhead counted for each entry, because ext4 gives it a block.
	entryBytes = 4 * units.KiB
	// spaceCheckBytes is how much is written between checks of the node's free space.
	spaceCheckBytes = 64 * units.MiB

	xattrPrefix = "SCHILY.xattr."
)

// Tree is a directory to which layers are applied.
type Tree struct {
	Root string

	checkSpace     func() error
	layers         int
	bytes, limit   uint64
	uncheckedBytes uint64
	// last is the name of the last entry, whose parent directories exist.
	last string
}

// NewTree makes a tree under dir for a disk of a size, with the directories that every sandbox
// needs. Layers replace and remove files, so together they may hold twice that size.
func NewTree(dir, workdir string, diskBytes uint64, checkSpace func() error) (*Tree, error) {
	// Only root may reach the image's set-user-id programs.
	private := filepath.Join(dir, "private")
	t := &Tree{Root: filepath.Join(private, "root"), checkSpace: checkSpace, limit: 2 * diskBytes}
	err := errors.Join(checkSpace(), os.Mkdir(private, 0o700))
	for name, mode := range map[string]fs.FileMode{"/dev": 0o755, "/etc": 0o755, "/proc": 0o555, "/sys": 0o555, "/tmp": fs.ModeSticky | 0o777} {
		err = cmp.Or(err, t.makeDirectory(name, mode))
	}
	if name := path.Clean("/" + workdir); err == nil {
		if _, absent := os.Stat(filepath.Join(t.Root, name)); absent != nil {
			err = t.makeDirectory(name, 0o755)
		}
	}
	return t, err
}

// makeDirectory creates a directory and its parents, ignoring the umask.
func (t *Tree) makeDirectory(name string, mode fs.FileMode) error {
	if name != "/" {
		if _, absent := os.Stat(filepath.Join(t.Root, path.Dir(name))); absent != nil {
			if err := t.makeDirectory(path.Dir(name), 0o755); err != nil {
				return err
			}
		}
	}
	name = filepath.Join(t.Root, name)
	return errors.Join(os.Mkdir(name, mode), os.Chown(name, 0, 0), os.Chmod(name, mode))
}

// Apply unpacks a tar archive over the tree. It does so on a thread that is chrooted to the
// tree, so that no name or link can lead outside it.
func (t *Tree) Apply(layer io.Reader) error {
	if t.layers++; t.layers > maxLayers {
		return status.Errorf(codes.InvalidArgument, "the image has more than %d layers", maxLayers)
	}
	r, w := io.Pipe()
	applied := make(chan error, 1)
	go func() {
		_, err := chrootarchive.ApplyUncompressedLayer(t.Root, r, nil)
		if err == nil {
			_, err = io.Copy(io.Discard, r)
		}
		_ = r.CloseWithError(err)
		applied <- err
	}()
	err := t.filter(w, layer)
	_ = w.CloseWithError(err)
	err = cmp.Or(err, <-applied)
	if _, known := status.FromError(err); known || errors.Is(err, syscall.ENOSPC) {
		return err
	}
	return status.Errorf(codes.InvalidArgument, "layer %d of the image cannot be unpacked: %.500v", t.layers, err)
}

// filter copies a layer without its devices and unsafe attributes, and enforces the size limit.
func (t *Tree) filter(to io.Writer, layer io.Reader) error {
	in, out := tar.NewReader(layer), tar.NewWriter(to)
	for {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			// Some programs pad an archive's end.
			if padding, err := io.CopyN(io.Discard, layer, spaceCheckBytes); !errors.Is(err, io.EOF) {
				return cmp.Or(err, status.Errorf(codes.InvalidArgument, "layer %d has over %d bytes after its end", t.layers, padding))
			}
			return out.Close()
		}
		if err != nil {
			return err
		}
		// Each link to an AUFS metadata file would be unpacked as a full copy, bypassing the limit.
		if header.Size < 0 || len(header.Name) > syscall.PathMax || strings.Contains(header.Name+header.Linkname, archive.WhiteoutLinkDir) {
			return fmt.Errorf("%.200q has a negative size, too long a name, or is a link of AUFS", header.Name)
		}
		overhead := t.overhead(header)
		if t.bytes, t.uncheckedBytes = t.bytes+overhead+uint64(header.Size), t.uncheckedBytes+overhead; t.bytes > t.limit {
			return status.Errorf(codes.InvalidArgument, "the image's layers hold over %s, twice its disk: ask for a larger disk", units.BytesSize(float64(t.limit)))
		}
		switch header.Typeflag {
		case tar.TypeChar, tar.TypeBlock, tar.TypeXGlobalHeader:
			continue
		case tar.TypeGNUSparse:
			header.Typeflag = tar.TypeReg
		}
		maps.DeleteFunc(header.PAXRecords, func(key, _ string) bool { return !keptAttribute(key) })
		header.Xattrs, header.Format = nil, tar.FormatPAX //nolint:staticcheck // The writer would put them back.
		if err := out.WriteHeader(header); err != nil {
			return err
		}
		if err := t.copy(out, in); err != nil {
			return err
		}
	}
}

// overhead is the space that an entry takes apart from its content, including implied parents.
func (t *Tree) overhead(header *tar.Header) uint64 {
	name, size := path.Clean("/"+header.Name), uint64(entryBytes)
	for dir := path.Dir(name); dir != "/" && !strings.HasPrefix(t.last+"/", dir+"/"); dir = path.Dir(dir) {
		size += entryBytes
	}
	t.last = name
	for key, value := range header.PAXRecords {
		size += uint64(len(key) + len(value))
	}
	return size
}

func (t *Tree) copy(to io.Writer, from io.Reader) error {
	for {
		n, err := io.CopyN(to, from, spaceCheckBytes)
		if t.uncheckedBytes += uint64(n); t.uncheckedBytes >= spaceCheckBytes {
			if err := t.checkSpace(); err != nil {
				return err
			}
			t.uncheckedBytes = 0
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// keptAttribute rejects the extended attributes that the node's own filesystem or security
// modules would act on.
func keptAttribute(key string) bool {
	name, ok := strings.CutPrefix(key, xattrPrefix)
	return ok && (strings.HasPrefix(name, "user.") || strings.HasPrefix(name, "system.posix_acl_") || name == "security.capability")
}
