package backupfile

import (
	"bytes"
	"compress/gzip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/internal/record"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
)

// The input is a backup's uncompressed content, because gzip's checksum would reject every
// mutation.
func FuzzBackup(f *testing.F) {
	for _, path := range []string{"keys/operator", "keys/../../a"} {
		data, err := record.Marshal(&backupv1.Backup{
			Keys:  []*backupv1.Key{{Name: "coppice:layout", Type: "string", Arguments: [][]byte{{'1'}}}},
			Files: map[string][]byte{"stack.json": []byte("{}")}, VaultFiles: map[string][]byte{path: {1}},
		})
		require.NoError(f, err)
		f.Add(data, uint(1))
	}
	f.Fuzz(func(t *testing.T, data []byte, cut uint) {
		var file bytes.Buffer
		compressed, _ := gzip.NewWriterLevel(&file, gzip.NoCompression)
		_, _ = compressed.Write(data)
		require.NoError(t, compressed.Close())
		_, err := Read(bytes.NewReader(file.Bytes()[:cut%uint(file.Len())]))
		require.Error(t, err, "a part is no backup")

		saved, err := Read(&file)
		if err != nil {
			return
		}
		for path := range saved.GetVaultFiles() {
			require.True(t, strings.HasPrefix(filepath.Join("/vault", path)+"/", "/vault/"), path)
		}
		require.NoError(t, Write(&file, saved))
		again, err := Read(&file)
		require.NoError(t, err)
		require.True(t, proto.Equal(saved, again))
	})
}
