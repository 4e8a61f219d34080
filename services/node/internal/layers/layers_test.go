package layers

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/docker/go-units"
	"github.com/moby/go-archive/chrootarchive"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/archive"
	"github.com/coppice/coppice/internal/testbed"
	"github.com/coppice/coppice/services/node/internal/ext4"
	"github.com/coppice/coppice/services/node/internal/volume"
)

type item struct {
	tar.Header
	content string
}

func file(name, content string) item {
	return item{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(content))}, content}
}

func other(kind byte, name, target string) item {
	return item{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target, Mode: 0o755}}
}

func (i item) with(attribute, value string) item {
	if i.PAXRecords == nil {
		i.PAXRecords = map[string]string{}
	}
	i.PAXRecords[xattrPrefix+attribute] = value
	return i
}

func pack(t *testing.T, items []item) *bytes.Buffer {
	var packed bytes.Buffer
	w := tar.NewWriter(&packed)
	for _, i := range items {
		if i.Format = tar.FormatPAX; i.ModTime.IsZero() {
			i.ModTime = time.Unix(1_700_000_000, 0)
		}
		require.NoError(t, w.WriteHeader(&i.Header))
		_, err := w.Write([]byte(i.content))
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return &packed
}

// build returns the path of a disk, which e2fsck has passed unless there is an error.
func build(t *testing.T, size uint64, layers ...[]item) (string, error) {
	image := volume.Image(t.TempDir())
	return image.Disk(), image.Format(t.Context(), size, func(disk *ext4.Writer) error {
		tree, err := NewTree(disk, "", size, func() error { return nil })
		for i := 0; i < len(layers) && err == nil; i++ {
			err = tree.Apply(pack(t, layers[i]))
		}
		return err
	})
}

func mount(t *testing.T, disk string) string {
	dir := t.TempDir()
	testbed.Run(t, "mount", "-o", "loop", disk, dir)
	t.Cleanup(func() { testbed.Run(t, "umount", dir) })
	return dir
}

// describe lists all about a tree but its directories' times and link counts.
func describe(t *testing.T, dir string) string {
	text := testbed.Run(t, "sh", "-ec", `cd "$0"; find . -type d -printf '%p %m %U %G\n' -o -printf '%p %y %m %U %G %n %s %l %T@\n' | sort
		find . -type f -print0 | sort -z | xargs -0 cksum`, dir)
	require.NoError(t, filepath.WalkDir(dir, func(name string, _ fs.DirEntry, _ error) error {
		attributes, err := archive.Attributes(name)
		if len(attributes) > 0 {
			text += fmt.Sprintf("\n%s %q", strings.TrimPrefix(name, dir), attributes)
		}
		return err
	}))
	return text
}

// acl lets the user 1000 read what is otherwise of mode 0644.
func acl() string {
	const nobody = 1<<32 - 1
	data, _ := binary.Append(nil, binary.LittleEndian, []uint32{2, 6<<16 | 0x1, nobody, 4<<16 | 0x2, 1000, 4<<16 | 0x4, nobody, 4<<16 | 0x10, nobody, 4<<16 | 0x20, nobody})
	return string(data)
}

func TestTheKernelFindsWhatDockerWouldUnpack(t *testing.T) {
	capability, _ := binary.Append(nil, binary.LittleEndian, []uint32{0x2000001, 1 << 13, 0, 0, 0})
	owned := file("a/owned", "x").with("security.capability", string(capability))
	owned.Uid, owned.Gid, owned.Mode, owned.ModTime = 70_000, 80_000, 0o6750, time.Date(2050, 1, 2, 3, 4, 5, 6, time.UTC)
	lower := []item{
		other(tar.TypeDir, "./", ""), other(tar.TypeDir, "a/", "").with("user.dir", "1"), owned, file("/implied/deep/empty", ""),
		file("a/gone", "1"), other(tar.TypeLink, "kept", "a/gone"), other(tar.TypeLink, "a/twice", "./kept"), other(tar.TypeFifo, "pipe", ""),
		other(tar.TypeSymlink, "absolute", "/a"), other(tar.TypeSymlink, "a/up", "../implied"), other(tar.TypeSymlink, "long", strings.Repeat("x/", 30)),
		file("opaque/old", "1"), file("opaque/both/old", "1"), file("was-dir/x", "1"), file("was-file", "1"), file("tree/x/y", "1"), file("\xff "+strings.Repeat("n", 253), "1"),
		file("attributes", "").with("user.é", strings.Repeat("v", 2001)).with("user.b", "1").with("system.posix_acl_access", acl()),
		other(tar.TypeDir, "inherits", "").with("system.posix_acl_default", acl()),
		// With this many holes, the extent tree has three levels.
		file("holes", strings.Repeat(strings.Repeat("x", 4096)+strings.Repeat("\x00", 4096), 1400)+"\x00"),
	}
	for i := range 1000 {
		lower = append(lower, file(fmt.Sprintf("many/%d%s", i, strings.Repeat("n", i%50)), strings.Repeat("c", 7*i)))
	}
	upper := []item{
		file("a/.wh.gone", ""), file(".wh.tree", ""), file("absolute/through", "2"), file("a/up/through", "2"), file("was-dir", "2"), other(tar.TypeDir, "was-file", ""),
		other(tar.TypeDir, "opaque/both", ""), file("opaque/both/new", "2"), file("opaque/.wh..wh..opq", ""), file("opaque/new", "2"), file("many/0", "again"),
	}
	disk, err := build(t, 300*units.MiB, lower, upper)
	require.NoError(t, err)

	want := t.TempDir()
	testbed.Run(t, "sh", "-ec", `cd "$0"; chmod 755 .; mkdir -m 755 dev etc; mkdir -m 555 proc sys; mkdir -m 1777 tmp; mkdir -m 700 lost+found`, want)
	for _, layer := range [][]item{lower, upper} {
		_, err := chrootarchive.ApplyUncompressedLayer(want, pack(t, layer), nil)
		require.NoError(t, err)
	}
	got := mount(t, disk)
	assert.Equal(t, describe(t, want), describe(t, got))
	testbed.Run(t, "sh", "-ec", `cd "$0"; cp -a many copy; echo more >>holes; rm -r many a attributes; fsfreeze -f .; e2fsck -fn "$1" || bad=1; fsfreeze -u .; [ -z "$bad" ]`, got, disk)
}

func TestRemovedFilesLeaveNoTraceAndTakeNoRoom(t *testing.T) {
	kept := strings.Repeat("0123456", units.MiB)
	disk, err := build(t, 16*units.MiB, []item{file("secret", strings.Repeat("hunter2", units.MiB))}, []item{file("kept", kept), file("next", "1"), file(".wh.secret", "")})
	require.NoError(t, err)
	raw, err := os.ReadFile(disk)
	require.NoError(t, err)
	assert.Equal(t, 16*units.MiB, len(raw))
	assert.False(t, bytes.Contains(raw, []byte("hunter2")))
	assert.True(t, kept+"1" == testbed.Run(t, "sh", "-c", `cd "$0"; cat kept next`, mount(t, disk)))
}

func TestDevicesAndOtherAttributesAreLeftOut(t *testing.T) {
	disk, err := build(t, 16*units.MiB, []item{other(tar.TypeChar, "dev/mem", ""), file("a", "").with("trusted.overlay.opaque", "y").with("security.selinux", "x")})
	require.NoError(t, err)
	assert.NotRegexp(t, "mem|overlay|selinux", describe(t, mount(t, disk)))
}

func TestWhatCannotBeUnpackedIsRefused(t *testing.T) {
	stranger := file("a", "")
	stranger.Uid = 1 << 32
	var many []item
	for i := range 1024 {
		many = append(many, file(fmt.Sprint(i), ""))
	}
	for _, bad := range []struct {
		reason string
		layer  []item
	}{
		{"leads outside", []item{file("../a", "")}},
		{"too many levels", []item{other(tar.TypeSymlink, "a", "a"), file("a/b", "")}},
		{"not a directory", []item{file("a", ""), file("a/b", "")}},
		{"too long", []item{other(tar.TypeSymlink, "a", strings.Repeat("d/", 2000)), file("a/"+strings.Repeat("d/", 50)+"f", "")}},
		{"hard link", []item{other(tar.TypeLink, "a", "missing/b")}},
		{"hard link", []item{other(tar.TypeLink, "etc/loop", "etc")}},
		{"the name", []item{file(strings.Repeat("n", 256), "")}},
		{"a link to", []item{other(tar.TypeSymlink, "a", "")}},
		{"out of range", []item{stranger}},
		{"unknown", []item{other('Z', "a", "")}},
		{"the attribute", []item{file("a", "").with("system.posix_acl_access", acl()[:20])}},
		{"attributes take over", []item{file("a", "").with("user.a", strings.Repeat("v", 4096))}},
		{"does not fit", []item{file("a", strings.Repeat("x", 15*units.MiB))}},
		{"does not fit", many},
	} {
		_, err := build(t, 16*units.MiB, bad.layer)
		assert.Equal(t, codes.InvalidArgument, status.Code(err), bad.reason)
		assert.ErrorContains(t, err, bad.reason)
	}
}
