package buildhelper

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

const eraseChunk = 256 << 10

// erase overwrites the files under dir with zeros.
func erase(dir string) error {
	buffer, zeros := make([]byte, eraseChunk), make([]byte, eraseChunk)
	return filepath.WalkDir(dir, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		file, err := os.OpenFile(name, os.O_RDWR, 0)
		if err != nil {
			return err
		}
		for offset := int64(0); err == nil; offset += eraseChunk {
			var n int
			// Reading first keeps a hole from being filled.
			if n, err = file.ReadAt(buffer, offset); !bytes.Equal(buffer[:n], zeros[:n]) {
				if _, failed := file.WriteAt(zeros[:n], offset); failed != nil {
					err = failed
				}
			}
		}
		if errors.Is(err, io.EOF) {
			err = nil
		}
		return errors.Join(err, file.Close())
	})
}
