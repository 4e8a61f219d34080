package rig

import (
	"archive/tar"
	"bufio"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"

	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/arch"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// ServeImage serves an image from a registry on loopback until the row ends, and returns its
// reference. It has the built-in template's files, and a layer with that many more of random bytes.
func (b *Bench) ServeImage(files, fileSize int) (string, error) {
	blobs, err := b.Scratch()
	if err != nil {
		return "", err
	}
	id, err := b.Create(&v1.CreateSessionRequest{})
	if err != nil {
		return "", err
	}
	system, systemErr := writeBlob(blobs, types.OCIUncompressedLayer, func(w io.Writer) error {
		return b.Download(b.Ctx, id, "/", w, client.TransferOptions{User: "0:0", Archive: true, Exact: true})
	})
	data, dataErr := writeBlob(blobs, types.OCIUncompressedLayer, func(w io.Writer) error { return writeRandomFiles(w, files, fileSize) })
	config, configErr := writeBlob(blobs, types.OCIConfigJSON, func(w io.Writer) error {
		return json.NewEncoder(w).Encode(oci.ConfigFile{OS: "linux", Architecture: arch.Native, RootFS: oci.RootFS{Type: "layers", DiffIDs: []oci.Hash{system.Digest, data.Digest}}})
	})

	routes := http.NewServeMux()
	routes.HandleFunc("GET /v2/{$}", func(http.ResponseWriter, *http.Request) {})
	routes.Handle("GET /v2/image/blobs/", http.StripPrefix("/v2/image/blobs/", http.FileServer(http.Dir(blobs))))
	routes.HandleFunc("GET /v2/image/manifests/latest", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", string(types.OCIManifestSchema1))
		_ = json.NewEncoder(w).Encode(oci.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: config, Layers: []oci.Descriptor{system, data}})
	})
	server := httptest.NewServer(routes)
	b.Later(func() error { server.Close(); return nil })
	return server.Listener.Addr().String() + "/image", errors.Join(systemErr, dataErr, configErr, b.Remove(id))
}

// writeBlob makes a file that is named by its digest.
func writeBlob(dir string, kind types.MediaType, write func(io.Writer) error) (oci.Descriptor, error) {
	file, err := os.CreateTemp(dir, "")
	if err != nil {
		return oci.Descriptor{}, err
	}
	sum := sha256.New()
	out := bufio.NewWriterSize(io.MultiWriter(file, sum), 1<<20)
	err = errors.Join(write(out), out.Flush())
	size, seekErr := file.Seek(0, io.SeekCurrent)
	blob := oci.Descriptor{MediaType: kind, Size: size, Digest: oci.Hash{Algorithm: "sha256", Hex: fmt.Sprintf("%x", sum.Sum(nil))}}
	return blob, errors.Join(err, seekErr, file.Sync(), file.Close(), os.Rename(file.Name(), filepath.Join(dir, blob.Digest.String())))
}

func writeRandomFiles(w io.Writer, count, size int) error {
	archive, content := tar.NewWriter(w), make([]byte, size)
	for i := range count {
		rand.Read(content)
		if err := archive.WriteHeader(&tar.Header{Name: fmt.Sprintf("opt/%d/%d", i/100, i), Mode: 0o644, Size: int64(size)}); err != nil {
			return err
		}
		if _, err := archive.Write(content); err != nil {
			return err
		}
	}
	return archive.Close()
}

// BuildTemplate writes files into a build's context, and builds its Dockerfile with the command line.
func (b *Bench) BuildTemplate(name, dir string, files map[string]string) error {
	for file, content := range files {
		if err := os.WriteFile(filepath.Join(dir, file), []byte(content), 0o644); err != nil {
			return err
		}
	}
	_, err := b.Coppice(b.Ctx, "template", "build", name, "--dockerfile", filepath.Join(dir, "Dockerfile"))
	return err
}
