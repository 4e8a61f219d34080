package volume

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/docker/go-units"
	"github.com/google/renameio/v2"
)

// Import copies an ext4 image to the volume as a template, and returns the digest of its
// content and of defaults. It does not read an unchanged file again.
func (v *Volume) Import(path string, defaults []byte) (string, error) {
	source, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer source.Close()
	stat, err := source.Stat()
	if err != nil {
		return "", err
	}
	digestLink := v.path("templates", fmt.Sprintf(".imported-%x", sha256.Sum256(fmt.Append(nil, stat.Size(), stat.ModTime().UnixNano(), defaults))))
	if digest, err := os.Readlink(digestLink); err == nil && v.Template(digest).Exists() {
		return digest, nil
	}

	var digest string
	err = v.build(func(staged Image) (Image, error) {
		hash := sha256.New()
		fmt.Fprintf(hash, "%x %d\n", defaults, stat.Size())
		err := copySparse(staged, source, hash)
		digest = hex.EncodeToString(hash.Sum(nil))
		return v.Template(digest), err
	})
	if err != nil {
		return "", err
	}
	return digest, renameio.Symlink(digest, digestLink)
}

// copySparse copies source to an image's disk with holes for its zeros, and writes the
// blocks that it keeps, with their offsets, to hash.
func copySparse(image Image, source io.Reader, hash io.Writer) error {
	target, err := create(image.Disk())
	if err != nil {
		return err
	}
	defer target.Close()

	block, zeros := make([]byte, 256*units.KiB), make([]byte, 256*units.KiB)
	for offset := int64(0); ; {
		n, err := io.ReadFull(source, block)
		if errors.Is(err, io.EOF) {
			return target.Truncate(offset)
		}
		if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		if !bytes.Equal(block[:n], zeros[:n]) {
			fmt.Fprintf(hash, "%d\n", offset)
			if _, err := io.MultiWriter(hash, io.NewOffsetWriter(target, offset)).Write(block[:n]); err != nil {
				return err
			}
		}
		offset += int64(n)
	}
}
