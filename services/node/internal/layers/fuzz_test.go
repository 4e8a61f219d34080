//go:build long

package layers

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The filter's output must be within the limit, and have no devices and no attributes that affect the node.
func FuzzFilter(f *testing.F) {
	f.Add(byte(tar.TypeReg), "a/b", "", xattrPrefix+"user.a", uint16(10))
	f.Add(byte(tar.TypeReg), "a", "", xattrPrefix+"trusted.overlay.opaque", uint16(60000))
	f.Add(byte(tar.TypeChar), "dev/a", "", "comment", uint16(0))
	f.Add(byte(tar.TypeLink), "a", ".wh..wh.plnk/1", "comment", uint16(0))
	f.Add(byte(tar.TypeDir), strings.Repeat("a/", 30), "", xattrPrefix+"btrfs.compression", uint16(0))
	f.Fuzz(func(t *testing.T, kind byte, name, link, record string, size uint16) {
		var layer, passed bytes.Buffer
		w := tar.NewWriter(&layer)
		for range 2 {
			if w.WriteHeader(&tar.Header{Typeflag: kind, Name: name, Linkname: link, Size: int64(size), PAXRecords: map[string]string{record: "x"}}) == nil {
				_, _ = w.Write(make([]byte, size)) // This fails unless the entry is a regular file.
			}
		}
		tree := &Tree{limit: 64 << 10, checkSpace: func() error { return nil }}
		if w.Close() != nil || tree.filter(&passed, &layer) != nil {
			return
		}
		var total int64
		for entries := tar.NewReader(&passed); ; {
			header, err := entries.Next()
			if errors.Is(err, io.EOF) {
				break
			}
			require.NoError(t, err)
			require.NotContains(t, []byte{tar.TypeChar, tar.TypeBlock}, header.Typeflag)
			for key := range header.PAXRecords {
				require.NotRegexp(t, `^SCHILY\.xattr\.(trusted|btrfs|security\.selinux)`, key)
			}
			total += entryBytes + header.Size
		}
		require.LessOrEqual(t, uint64(total), tree.limit)
	})
}
