// Package backupfile reads and writes the file of `coppice backup`: one protobuf message,
// compressed with gzip and usually encrypted with age.
package backupfile

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"path/filepath"
	"slices"

	"github.com/coppice/coppice/internal/record"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
)

// maxSize is Protocol Buffers' limit on a message.
const maxSize = math.MaxInt32

// Write writes a backup without encryption.
func Write(to io.Writer, saved *backupv1.Backup) error {
	data, err := record.Marshal(saved)
	if err != nil {
		return err
	}
	if len(data) >= maxSize {
		return errors.New("the backup would be over the limit of 2 GiB")
	}
	compressed := gzip.NewWriter(to)
	_, err = compressed.Write(data)
	return errors.Join(err, compressed.Close())
}

// Read reads an unencrypted backup. It fails for one that is truncated or damaged.
func Read(from io.Reader) (*backupv1.Backup, error) {
	var data []byte
	compressed, err := gzip.NewReader(from)
	if err == nil {
		data, err = io.ReadAll(io.LimitReader(compressed, maxSize))
	}
	saved := &backupv1.Backup{}
	if err == nil {
		err = record.Unmarshal(data, saved)
	}
	if err != nil {
		return nil, fmt.Errorf("not a whole backup from `coppice backup create`: %w", err)
	}
	for _, path := range slices.AppendSeq(slices.Collect(maps.Keys(saved.GetFiles())), maps.Keys(saved.GetVaultFiles())) {
		if !filepath.IsLocal(path) {
			return nil, fmt.Errorf("the backup names the file %.200q, which is outside its directory", path)
		}
	}
	return saved, nil
}
