package agents

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/internal/arch"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

func (r *rig) requireBusyboxData(id string) {
	r.t.Helper()
	assert.Equal(r.t, "emptied same special through / new / 4750 1234 99 2",
		r.sh(id, "echo $(ls /data) / $(ls /data/emptied) / $(stat -c '%a %u %g %h' /data/special)"))
	found, err := r.Files.StatFile(r.ctx, &coppicev1.StatFileRequest{Session: id, Location: client.Locate("/data/special", "0"), Attributes: true})
	require.NoError(r.t, err)
	assert.Equal(r.t, map[string]string{"colour": "green"}, found.GetFile().GetAttributes())
}

func TestAnImageFromARegistryRunsAsItWasMade(t *testing.T) {
	r := newRig(t)
	assert.Contains(t, r.refused("template", "build", "pulled", "--image", theRegistry.image), "UNAUTHORIZED")
	build := r.Command(r.ctx, "template", "build", "pulled:v1", "--image", theRegistry.image, "--registry-user", registryUser, "--memory", "128MiB")
	build.Stdin = strings.NewReader(registryPassword + "\r\n")
	printed, err := build.Output()
	require.NoError(t, err)
	digest := strings.TrimSpace(string(printed))

	id := r.create("--template", "pulled:v1")
	assert.Equal(t, "app /srv/app a=b", r.sh(id, "echo $(id -un) $PWD $GREETING"))
	r.requireBusyboxData(id)

	r.coppice("template", "tag", digest, "pulled")
	assert.Regexp(t, `pulled:v1,pulled:latest +`+digest[:19]+` +true +\d +128MiB`, r.coppice("template", "ls"))
	assert.NotContains(t, r.coppice("ls"), "suspended")
	r.coppice("template", "rm", "pulled")
	assert.Contains(t, r.refused("create", "--template", digest), "there is no template")
	r.coppice("suspend", id)
	r.requireBusyboxData(id)
}

func saved(t *testing.T, image v1.Image) string {
	path := filepath.Join(t.TempDir(), "image.tar")
	require.NoError(t, tarball.WriteToFile(path, name.MustParseReference("saved:1"), image))
	return path
}

func TestAnImageWithNoShellRunsFromAFileOrALayout(t *testing.T) {
	r := newRig(t)
	programs, err := busybox()
	require.NoError(t, err)
	image, err := imageOf(v1.Config{User: "65532"}, programs)
	require.NoError(t, err)
	dir, err := layout.Write(t.TempDir(), empty.Index)
	require.NoError(t, err)
	require.NoError(t, dir.AppendImage(image))

	digest := r.coppice("template", "build", "bare", "--image", saved(t, image), "--cold")
	assert.Equal(t, digest, r.coppice("template", "build", "laid-out", "--image", string(dir), "--cold", "--no-cache"))
	compressed := saved(t, image)
	require.NoError(t, exec.Command("gzip", "-1", compressed).Run())
	assert.Equal(t, digest, r.coppice("template", "build", "compressed", "--image", compressed+".gz", "--cold", "--no-cache"))
	assert.Equal(t, "65532", r.coppice("run", "--template", "laid-out", "--", "/bin/busybox", "id", "-u"))
	scratch := write(t, map[string]string{"Dockerfile": "FROM scratch\nCOPY --from=template://bare /bin/busybox /echo"})
	r.coppice("template", "build", "tiny", "--dockerfile", filepath.Join(scratch, "Dockerfile"))
	assert.Equal(t, "hi", r.coppice("run", "--template", "tiny", "--", "/echo", "hi"))
	assert.Contains(t, r.refused("template", "build", "bare", "--image", "./main_test.go"), "is not one image")
	assert.Contains(t, r.refused("template", "build", "Bare", "--image", string(dir)), "is not a template's name")
}

func TestABuildTakesTheImageOfItsArchitecture(t *testing.T) {
	r := newRig(t)
	other := map[string]string{arch.AMD64: arch.ARM64, arch.ARM64: arch.AMD64}[arch.Native]
	programs, err := busybox("sh")
	require.NoError(t, err)
	native, err := imageOf(v1.Config{Env: []string{"WHICH=native"}}, programs)
	require.NoError(t, err)
	foreign, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: other})
	require.NoError(t, err)
	dir, err := layout.Write(t.TempDir(), empty.Index)
	require.NoError(t, err)
	require.NoError(t, dir.AppendImage(foreign, layout.WithPlatform(v1.Platform{OS: "linux", Architecture: other})))
	require.NoError(t, dir.AppendImage(native, layout.WithPlatform(v1.Platform{OS: "linux", Architecture: arch.Native})))

	r.coppice("template", "build", "either", "--image", string(dir), "--cold")
	assert.Equal(t, "native", r.coppice("run", "--template", "either", "--", "/bin/sh", "-c", "echo $WHICH"))
	assert.Contains(t, r.coppice("template", "inspect", "either"), `"architecture": "`+arch.Native)
	assert.Contains(t, r.refused("template", "build", "either", "--image", saved(t, foreign)), "the image is for linux/"+other)
	assert.Contains(t, r.refused("template", "build", "either", "--image", string(dir), "--platform", other), "another architecture than "+other)
	assert.Contains(t, r.refused("template", "build", "either", "--image", string(dir), "--platform", "linux/riscv64"), "is not supported")
}

func TestAnImageStaysWithinItsDisk(t *testing.T) {
	r, outside := newRig(t), t.TempDir()
	build := func(flags []string, layers ...[]entry) error {
		image, err := imageOf(v1.Config{}, layers...)
		require.NoError(t, err)
		return errorOf(r.Coppice(r.ctx, append([]string{"template", "build", "hostile", "--cold", "--image", saved(t, image)}, flags...)...))
	}
	// Whether these are refused or land inside the image is up to the unpacker.
	_ = build(nil, []entry{symlink("out", outside)}, []entry{file("out/planted", "")})
	_ = build(nil, []entry{file(strings.Repeat("../", 20)+outside+"/planted", "")})
	assert.NoFileExists(t, filepath.Join(outside, "planted"))

	assert.ErrorContains(t, build(nil, []entry{file(".wh..wh.plnk/1", "")}), "a link of AUFS")
	small := []string{"--disk", "16MiB"}
	assert.ErrorContains(t, build(small, []entry{file("large", strings.Repeat("x", 33<<20))}), "twice its disk")
	assert.ErrorContains(t, build(small, []entry{file("large", strings.Repeat("x", 17<<20))}), "does not fit")
}

func TestAMultiStageDockerfile(t *testing.T) {
	r := newRig(t)
	image, err := busyboxImage()
	require.NoError(t, err)
	r.coppice("template", "build", "small", "--image", saved(t, image), "--cold")
	dir := write(t, map[string]string{
		".dockerignore": "**/*.log\r\n", "site/index.html": "hello", "site/debug.log": "",
		"Dockerfile": "\ufeff" + strings.ReplaceAll(`ARG RUNTIME=small
FROM template://base AS fetch
ARG HOST
RUN curl -sS https://$HOST/ -o /tmp/fetched && ! curl -sSf https://other.test/ && echo "fetched from $HOST"

FROM template://base AS unused
RUN false

from template://${RUNTIME}
ENV PORT=8080
USER root
WORKDIR /www
COPY --chown=app:staff --chmod=750 site/ ./
COPY --from=fetch /tmp/fetch* /fetched
COPY --chown=app site/index.html /made/for/app/
USER app
HEALTHCHECK CMD wget -qO- http://127.0.0.1:$PORT/
CMD sleep 1; httpd -f -p $PORT
`, "\n", "\r\n"),
	})
	build := func() string {
		return r.output(r.Command(r.ctx, "template", "build", "web", "--dockerfile", filepath.Join(dir, "Dockerfile"), "--build-arg", "HOST="+siteName, "--allow", siteName))
	}
	assert.Contains(t, build(), "\nfetched from "+siteName)
	// The second session must boot, and the first starts from memory.
	for _, flags := range [][]string{nil, {"--memory", "200MiB"}} {
		id := r.create(append(flags, "--template", "web")...)
		assert.Equal(t, "hello index.html app staff 750 1000 1234", r.sh(id, "echo $(wget -qO- http://127.0.0.1:$PORT/) $(ls) $(stat -c '%U %G %a' index.html) $(stat -c %u /fetched /made)"))
		r.requireBusyboxData(id)
	}
	again := build()
	assert.Equal(t, 5, strings.Count(again, "(cached)"), again)
	assert.NotContains(t, again, "Making")
	assert.Empty(t, r.coppice("ls", "-q", "--label", "coppice.build=web"))
}

func TestATemplateFromASessionHasItsMemory(t *testing.T) {
	r := newRig(t)
	source := r.create("--env", "KEPT=yes")
	r.sh(source, "echo in-memory >/dev/shm/note; echo on-disk >note")
	first := r.coppice("template", "build", "warm", "--session", source)
	r.sh(source, "echo newer >note")
	assert.NotEqual(t, first, r.coppice("template", "build", "warm:next", "--session", source))
	r.coppice("rm", source)
	assert.Equal(t, "in-memory on-disk yes", r.sh(r.create("--template", first), "echo $(cat /dev/shm/note note) $KEPT"))

	r.coppice("template", "tag", "warm:next", "warm")
	assert.Equal(t, "newer", r.sh(r.create("--template", "warm"), "cat note"))
	assert.NotContains(t, r.coppice("template", "ls", "-q"), first)
	r.coppice("template", "tag", first, "warm:previous")
	assert.Contains(t, r.coppice("template", "inspect", "warm:previous"), `"delete_time": null`)
}
