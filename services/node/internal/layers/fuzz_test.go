//go:build long

package layers

import (
	"archive/tar"
	"io"
	"strings"
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A layer is refused as invalid, or gives a disk that e2fsck passes.
func FuzzLayer(f *testing.F) {
	f.Add(byte(tar.TypeReg), "a/b", "", "user.a", "x", uint16(10))
	f.Add(byte(tar.TypeReg), "lost+found", "", "system.posix_acl_access", acl(), uint16(60000))
	f.Add(byte(tar.TypeSymlink), "link/a", "../link", "security.capability", "x", uint16(0))
	f.Add(byte(tar.TypeLink), "a", ".wh..wh.plnk/1", "comment", "x", uint16(0))
	f.Add(byte(tar.TypeDir), strings.Repeat("a/", 30)+".wh..wh..opq", "", "btrfs.compression", "x", uint16(0))
	f.Fuzz(func(t *testing.T, kind byte, name, link, attribute, value string, size uint16) {
		entry := other(kind, name, link).with(attribute, value)
		if entry.Format = tar.FormatPAX; kind == tar.TypeReg {
			entry.Size, entry.content = int64(size), strings.Repeat("x", int(size))
		}
		if tar.NewWriter(io.Discard).WriteHeader(&entry.Header) != nil {
			return
		}
		_, err := build(t, 4*units.MiB, []item{other(tar.TypeSymlink, "link", "/etc"), entry}, []item{entry})
		require.Contains(t, []codes.Code{codes.OK, codes.InvalidArgument}, status.Code(err), err)
	})
}
