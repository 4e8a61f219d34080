package diff

import (
	"testing"

	"github.com/docker/go-units"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func TestTheLimitOfAComparedFilesSize(t *testing.T) {
	same := fakeTree{files: map[string]string{"/a": "same"}}
	for size, want := range map[uint64][]coppicev1.ContentComparison{
		256 * units.MiB: nil, 256*units.MiB + 1: {coppicev1.ContentComparison_CONTENT_COMPARISON_UNKNOWN},
	} {
		var got []coppicev1.ContentComparison
		p := page{trees: [2]Tree{same, same}, send: func(changes []*coppicev1.FileChange) error {
			got = append(got, changes[0].GetContent())
			return nil
		}}
		file := &coppicev1.FileInfo{Path: "/a", Type: coppicev1.FileType_FILE_TYPE_FILE, Size: size}
		p.add(&guestv1.WalkedFile{File: file, Inode: 1}, &guestv1.WalkedFile{File: file, Inode: 2})
		require.NoError(t, p.flush(t.Context()))
		assert.Equal(t, want, got)
	}
}
