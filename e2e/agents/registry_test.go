package agents

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/crypto/bcrypt"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/arch"
)

const (
	registryAddress  = "127.0.0.1:5000"
	registryUser     = "puller"
	registryPassword = "open sesame"
)

// registry is Debian's build of the reference registry, with one image and one login.
type registry struct {
	image string
	stop  func()
}

func startRegistry(dir string) (*registry, error) {
	hash, err := bcrypt.GenerateFromPassword([]byte(registryPassword), bcrypt.MinCost)
	settings := fmt.Sprintf("{version: 0.1, http: {addr: %q}, storage: {filesystem: {rootdirectory: %q}}, auth: {htpasswd: {realm: test, path: %q}}}",
		registryAddress, filepath.Join(dir, "blobs"), filepath.Join(dir, "logins"))
	server := exec.Command(tool("test-images", "usr", "bin", "docker-registry"), "serve", filepath.Join(dir, "registry.yaml"))
	server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := errors.Join(err,
		os.WriteFile(filepath.Join(dir, "logins"), fmt.Appendf(nil, "%s:%s\n", registryUser, hash), 0o600),
		os.WriteFile(filepath.Join(dir, "registry.yaml"), []byte(settings), 0o600), server.Start(),
	); err != nil {
		return nil, err
	}
	r := &registry{image: registryAddress + "/team/busybox:1", stop: func() { _, _ = server.Process.Kill(), server.Wait() }}
	reference, _ := name.ParseReference(r.image)
	image, err := busyboxImage()
	if err == nil {
		err = stack.Eventually(context.Background(), time.Minute, func() error {
			return remote.Write(reference, image, remote.WithAuth(&authn.Basic{Username: registryUser, Password: registryPassword}))
		})
	}
	return r, err
}

// entry is a file of a layer.
type entry struct {
	tar.Header
	content string
}

func file(name, content string) entry {
	return entry{tar.Header{Name: name, Mode: 0o644}, content}
}

func symlink(name, target string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}}
}

func imageOf(config v1.Config, layers ...[]entry) (v1.Image, error) {
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: arch.Native, Config: config, RootFS: v1.RootFS{Type: "layers"}})
	for _, entries := range layers {
		var packed bytes.Buffer
		archive := tar.NewWriter(&packed)
		for _, e := range entries {
			e.Size = int64(len(e.content))
			err = errors.Join(err, archive.WriteHeader(&e.Header), errorOf(io.WriteString(archive, e.content)))
		}
		closeErr := archive.Close()
		layer, layerErr := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(packed.Bytes())), nil })
		if err = errors.Join(err, closeErr, layerErr); err == nil {
			image, err = mutate.AppendLayers(image, layer)
		}
	}
	return image, err
}

func errorOf[T any](_ T, err error) error { return err }

// busybox is a layer with that program alone, and links to it under names.
func busybox(names ...string) ([]entry, error) {
	program, err := os.ReadFile(tool("test-images", "bin", "busybox"))
	layer := []entry{{tar.Header{Name: "bin/busybox", Mode: 0o755}, string(program)}}
	for _, name := range names {
		layer = append(layer, symlink("bin/"+name, "busybox"))
	}
	return layer, err
}

// busyboxImage has what is easily lost in unpacking.
func busyboxImage() (v1.Image, error) {
	programs, err := busybox("sh", "cat", "ls", "stat", "id", "mkdir", "httpd", "wget", "sleep")
	if err != nil {
		return nil, err
	}
	special := entry{tar.Header{Name: "data/special", Mode: 0o4750, Uid: 1234, Gid: 99, PAXRecords: map[string]string{"SCHILY.xattr.user.colour": "green"}}, "special"}
	return imageOf(v1.Config{Env: []string{"PATH=/bin", "GREETING=a=b"}, User: "app", WorkingDir: "/srv/app"}, programs,
		[]entry{
			file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1234:99::/data:/bin/sh\nuser:x:1000:99::/home/user:/bin/sh\n"), file("etc/group", "root:x:0:\nstaff:x:99:\n"),
			{tar.Header{Name: "bin/bash", Mode: 0o755}, "#!/bin/sh\nexec sh \"$@\"\n"}, {Header: tar.Header{Typeflag: tar.TypeDir, Name: "home/user", Mode: 0o755, Uid: 1000}},
			special, {Header: tar.Header{Typeflag: tar.TypeLink, Name: "data/same", Linkname: "data/special", Mode: special.Mode, Uid: 1234, Gid: 99}},
			file("data/gone", ""), file("data/emptied/old", ""), symlink("shortcut", "/data"),
		},
		[]entry{file("data/.wh.gone", ""), file("data/emptied/.wh..wh..opq", ""), file("data/emptied/new", ""), file("shortcut/through", "")})
}
