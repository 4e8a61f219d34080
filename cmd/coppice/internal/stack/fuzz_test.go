package stack

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/coppice/coppice/cmd/coppice/internal/stack/backup"
	"github.com/coppice/coppice/internal/certs"
	"github.com/coppice/coppice/internal/record"
	"github.com/coppice/coppice/internal/textfile/textfiletest"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
)

// No stack.json has a service other than the node run as root.
func FuzzIdentity(f *testing.F) {
	f.Add(`{"version": 1, "first_id": 1879048192, "api_key": "a", "platform_key": "b", "member": {"node": "n"}}`)
	f.Add(`{"version": 1, "first_id": 4294967295, "api_key": "a", "platform_key": "b"}`)
	f.Fuzz(func(t *testing.T, text string) {
		ids, err := parseIdentity([]byte(text), "stack.json")
		if err != nil {
			return
		}
		for _, v := range services {
			require.Equal(t, v == node, uint32(ids.user(v)) == 0, v.name)
			require.NotContains(t, []uint32{0, math.MaxUint32}, uint32(ids.callers(v)), v.name)
		}
		written, err := json.Marshal(ids)
		require.NoError(t, err)
		again, err := parseIdentity(written, "stack.json")
		require.NoError(t, err)
		require.Equal(t, ids, again)
	})
}

// The input is what a backup has compressed, since gzip's checksum would refuse every change.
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
		_, err := backup.Read(bytes.NewReader(file.Bytes()[:cut%uint(file.Len())]))
		require.Error(t, err, "a part is no backup")

		saved, err := backup.Read(&file)
		if err != nil {
			return
		}
		for path := range saved.GetVaultFiles() {
			require.True(t, strings.HasPrefix(filepath.Join("/vault", path)+"/", "/vault/"), path)
		}
		require.NoError(t, backup.Write(&file, saved))
		again, err := backup.Read(&file)
		require.NoError(t, err)
		require.True(t, proto.Equal(saved, again))
	})
}

func TestCertificatesSavedOnWindowsAreTheCleanOnes(t *testing.T) {
	clean, err := newAuthority()
	require.NoError(t, err)
	path, both := filepath.Join(t.TempDir(), "both.pem"), string(clean.Cert)+string(clean.Key)
	for how, saved := range textfiletest.OnWindows(both) {
		require.Equal(t, clean.Cert, onlyCertificates(saved), how)
		require.NoError(t, os.WriteFile(path, saved, 0o600))
		pair, err := readPair(path, path)
		require.NoError(t, err, how)
		require.Equal(t, certs.Pair{Cert: []byte(both), Key: []byte(both)}, pair, how)
	}
}
