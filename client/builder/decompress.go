package builder

import (
	"bufio"
	"errors"
	"io"
	"os"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/gzip"
	"github.com/moby/go-archive/compression"
)

const (
	readBuffer = 256 << 10
	// magicBytes is enough to tell how a stream is compressed.
	magicBytes = 16
)

// readCloser closes something else than it reads.
type readCloser struct {
	io.Reader
	io.Closer
}

// openBlob is layer.Uncompressed with a faster gzip. It is for a layer that is stored as a blob,
// since any other would first be compressed.
func openBlob(layer v1.Layer) (io.ReadCloser, error) {
	if kind, _ := layer.MediaType(); kind != types.DockerLayer && kind != types.OCILayer {
		return layer.Uncompressed()
	}
	blob, err := layer.Compressed()
	if err != nil {
		return nil, err
	}
	plain, err := gzip.NewReader(bufio.NewReaderSize(blob, readBuffer))
	if err != nil {
		_ = blob.Close()
		return layer.Uncompressed() // Some tools give every layer this type.
	}
	return readCloser{plain, blob}, nil
}

// savedImage returns an opener of an image's archive. That is opened again for each
// file in it, so a compressed one is first decompressed to a temporary file, if there is room.
func (b *Builder) savedImage(path string) tarball.Opener {
	direct := func() (io.ReadCloser, error) { return openCompressed(path) }
	plain, err := direct()
	if err != nil {
		return direct
	}
	defer plain.Close()
	if _, seekable := plain.(io.Seeker); seekable {
		return direct
	}
	temp, err := os.CreateTemp("", "coppice-image-")
	if err != nil {
		return direct
	}
	// Windows cannot remove a file that is open. Elsewhere, not even a kill leaves it behind.
	stillThere := os.Remove(temp.Name()) != nil
	discard := func() {
		if _ = temp.Close(); stillThere {
			_ = os.Remove(temp.Name())
		}
	}
	size, err := io.Copy(temp, plain)
	if err != nil {
		discard()
		return direct
	}
	b.cleanups = append(b.cleanups, discard)
	return func() (io.ReadCloser, error) { return section{io.NewSectionReader(temp, 0, size)}, nil }
}

type section struct{ *io.SectionReader }

func (section) Close() error { return nil }

func openCompressed(path string) (io.ReadCloser, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	var magic [magicBytes]byte
	n, _ := file.ReadAt(magic[:], 0)
	var plain io.Reader
	switch compression.Detect(magic[:n]) {
	case compression.None:
		// It stays seekable, so that looking for one of its files does not read the others.
		return file, nil
	case compression.Gzip:
		plain, err = gzip.NewReader(bufio.NewReaderSize(file, readBuffer))
	default:
		plain, err = compression.DecompressStream(file)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return readCloser{plain, file}, nil
}
