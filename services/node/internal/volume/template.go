package volume

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"

	"github.com/docker/go-units"
	"github.com/google/renameio/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Import copies an ext4 image in as a template, and returns the digest of its
// content and of defaults. An unchanged file is not read again.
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
	memo := v.path("templates", fmt.Sprintf(".imported-%x", sha256.Sum256(fmt.Append(nil, stat.Size(), stat.ModTime().UnixNano(), defaults))))
	if digest, err := os.Readlink(memo); err == nil && v.Template(digest).Exists() {
		return digest, nil
	}

	var digest string
	err = v.build(func(staged Image) (Image, error) {
		hash := sha256.New()
		fmt.Fprintf(hash, "%x %d\n", defaults, stat.Size())
		err := copySparse(staged.Disk(), source, hash)
		digest = hex.EncodeToString(hash.Sum(nil))
		return v.Template(digest), err
	})
	if err != nil {
		return "", err
	}
	return digest, renameio.Symlink(digest, memo)
}

// copySparse copies source to path with holes for its zeros, and writes the
// blocks that it keeps, with their offsets, to hash.
func copySparse(path string, source io.Reader, hash io.Writer) error {
	target, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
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

// Resize makes a staged image's disk, which no guest has written, size bytes large.
func (i Image) Resize(ctx context.Context, size uint64) error {
	stat, err := os.Stat(i.Disk())
	if err != nil {
		return err
	}
	shrink := size < uint64(stat.Size())
	if !shrink {
		if err := os.Truncate(i.Disk(), int64(size)); err != nil {
			return err
		}
	}
	// After shrinking, resize2fs cuts the file too.
	cmd := exec.CommandContext(ctx, resize2fs(), i.Disk(), strconv.FormatUint(size/units.KiB, 10)+"K")
	output, err := cmd.CombinedOutput()
	if err != nil && shrink && ctx.Err() == nil {
		return status.Errorf(codes.InvalidArgument, "the template does not fit on a disk of %s: ask for more, such as %s",
			units.BytesSize(float64(size)), units.BytesSize(float64(stat.Size())))
	}
	if err != nil {
		return fmt.Errorf("resize2fs: %w: %s", err, output)
	}
	return nil
}

// resize2fs is in sbin, which not every PATH has.
func resize2fs() string {
	if path, err := exec.LookPath("resize2fs"); err == nil {
		return path
	}
	return filepath.Join("/sbin", "resize2fs")
}
