package egress

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

// registry is a host with a package called greeter for each of pip, npm and apt.
func (r *rig) registry() *host {
	files := fstest.MapFS{}
	h := r.site(http.FileServerFS(files))
	const wheel = "greeter-1.0-py3-none-any.whl"
	const control = "Package: greeter\nVersion: 1.0\nArchitecture: all\nMaintainer: Nobody <nobody@hosts.test>\nDescription: Greets\n"
	deb := debOf(r.tarOf(map[string]string{"control": control}), r.tarOf(map[string]string{"greeting": "hello from apt"}))
	for name, file := range filesOf(map[string]string{
		"simple/greeter/index.html": `<!DOCTYPE html><a href="/` + wheel + `">` + wheel + `</a>`,
		wheel: r.zipOf(map[string]string{
			"greeter.py":                     "print('hello from pip')",
			"greeter-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n",
			"greeter-1.0.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
			"greeter-1.0.dist-info/RECORD":   "",
		}),
		"npm/greeter": fmt.Sprintf(`{"name": "greeter", "dist-tags": {"latest": "1.0.0"},
			"versions": {"1.0.0": {"name": "greeter", "version": "1.0.0", "dist": {"tarball": %q}}}}`, h.url("/npm/greeter.tgz")),
		"npm/greeter.tgz": r.tarOf(map[string]string{
			"package/package.json": `{"name": "greeter", "version": "1.0.0"}`,
			"package/index.js":     "console.log('hello from npm')",
		}),
		"debian/Packages":    fmt.Sprintf("%sFilename: greeter.deb\nSize: %d\nSHA256: %x\n", control, len(deb), sha256.Sum256([]byte(deb))),
		"debian/greeter.deb": deb,
	}) {
		files[name] = file
	}
	return h
}

func (h *host) pipInstall() string {
	return "pip install --quiet --disable-pip-version-check --index-url " + h.url("/simple") + " greeter"
}

func filesOf(texts map[string]string) fstest.MapFS {
	files := fstest.MapFS{}
	for name, text := range texts {
		files[name] = &fstest.MapFile{Data: []byte(text), Mode: 0o644}
	}
	return files
}

func (r *rig) zipOf(texts map[string]string) string {
	var packed bytes.Buffer
	archive := zip.NewWriter(&packed)
	require.NoError(r.t, errors.Join(archive.AddFS(filesOf(texts)), archive.Close()))
	return packed.String()
}

func (r *rig) tarOf(texts map[string]string) string {
	var packed bytes.Buffer
	compressor := gzip.NewWriter(&packed)
	archive := tar.NewWriter(compressor)
	require.NoError(r.t, errors.Join(archive.AddFS(filesOf(texts)), archive.Close(), compressor.Close()))
	return packed.String()
}

// debOf follows deb(5): an ar archive whose members are padded to even lengths.
func debOf(control, data string) string {
	deb := "!<arch>\n"
	for _, member := range [][2]string{{"debian-binary", "2.0\n"}, {"control.tar.gz", control}, {"data.tar.gz", data}} {
		name, body := member[0], member[1]
		deb += fmt.Sprintf("%-16s%-12d%-6d%-6d%-8d%-10d`\n%s%s", name, 0, 0, 0, 644, len(body), body, "\n"[:len(body)%2])
	}
	return deb
}
