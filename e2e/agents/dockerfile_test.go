package agents

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/internal/arch"
)

func TestCopyChoosesAndWritesFiles(t *testing.T) {
	r := newRig(t)
	r.smallImage("copying", v1.Config{Env: []string{"WHO=the image"}})
	dir := write(t, map[string]string{
		"package.json": "", "a/package.json": "", "a/index.js": "", "a/deep/package.json": "", "b/notes.md": "", "skipped/package.json": "", "private": "",
		".dockerignore": "a", "Dockerfile.dockerignore": "private\nDockerfile*\n.dockerignore", "Dockerfile": `# syntax=docker/dockerfile:1-labs
FROM --platform=$BUILDPLATFORM template://copying AS made
RUN mkdir -p /m/x/lib /m/y/lib && echo shared >/m/x/lib/a.tmp && ln /m/x/lib/a.tmp /m/x/lib/b.so && touch /m/y/lib/c.so /m/file && \
    ln -s c.so /m/y/lib/link && chown 5:6 /m/y && chmod 710 /m/y

FROM template://copying
ARG TARGETARCH TARGETVARIANT=none WHO=argument
WORKDIR /out
COPY --link --parents --exclude=skipped **/package.json b/./notes.md parents/
COPY --exclude=**/*.json --exclude=b --chmod=u+x,go= . excluded
COPY --from=made /m/*/lib/*.so wild/
COPY --from=made --parents --exclude=**/*.tmp /m/./x/ /m/./y/lib/link staged/
COPY <<one <<-'two' documents/
"$WHO" on $TARGETARCH
one
	$WHO
	two
`})
	r.build("copied", dockerfileFlags(dir)...)
	id := r.create("--template", "copied")
	assert.Equal(t, strings.Fields(`documents documents/one documents/two excluded excluded/a excluded/a/deep excluded/a/index.js excluded/skipped
		parents parents/a parents/a/deep parents/a/deep/package.json parents/a/package.json parents/notes.md parents/package.json
		staged staged/x staged/x/lib staged/x/lib/b.so staged/y staged/y/lib staged/y/lib/link wild wild/b.so wild/c.so`), strings.Fields(r.sh(id, "find * | sort")))
	assert.Equal(t, `700 / 5 6 710 c.so shared / "argument" on `+arch.Native+` $WHO / the image`,
		r.sh(id, `echo $(stat -c %a excluded/a/index.js) / $(stat -c '%u %g %a' staged/y) $(readlink staged/y/lib/link) $(cat staged/x/lib/b.so) / $(cat documents/*) / $WHO`))

	// Files that a COPY leaves out do not affect its cache key.
	for _, name := range []string{"b/new.js", "skipped/package.json"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte("changed"), 0o644))
	}
	assert.NotContains(t, r.build("copied", dockerfileFlags(dir)...), "Making")
}

func TestOnBuildRunsOnceInTheNextBuild(t *testing.T) {
	r := newRig(t)
	r.smallImage("triggering", v1.Config{OnBuild: []string{"COPY note /", "ENV FROM=image"}})
	first := write(t, map[string]string{"note": "copied", "Dockerfile": `FROM template://triggering AS parent
ONBUILD RUN echo said: $FROM $(cat /note)
FROM parent AS child
FROM child
ONBUILD RUN <<END
echo said: template
END
`})
	assert.Equal(t, []string{"image copied"}, said(r.build("triggered", dockerfileFlags(first)...)))
	assert.Equal(t, []string{"template"}, said(r.build("last", dockerfileFlags(write(t, map[string]string{"Dockerfile": "FROM template://triggered"}))...)))
	assert.Regexp(t, `line 2: its ONBUILD COPY note /: there is no "note"`,
		r.refused(append([]string{"template", "build", "broken"}, dockerfileFlags(write(t, map[string]string{"Dockerfile": "\nFROM template://triggering"}))...)...))
}

func tarFile(t *testing.T, prefix string, entries ...entry) string {
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	for _, e := range entries {
		e.Name, e.Size = prefix+e.Name, int64(len(e.content))
		require.NoError(t, archive.WriteHeader(&e.Header))
		require.NoError(t, errorOf(io.WriteString(archive, e.content)))
	}
	require.NoError(t, archive.Close())
	return filepath.Join(write(t, map[string]string{"files.tar": packed.String()}), "files.tar")
}

func TestAnImageFromARootFilesystem(t *testing.T) {
	r := newRig(t)
	programs, err := busybox("sh", "cat")
	require.NoError(t, err)
	// A manifest does not make it a saved image.
	entries := append([]entry{file("manifest.json", "[]"), {Header: tar.Header{Typeflag: tar.TypeChar, Name: "dev/null"}}, file("etc/note", "plain")}, programs...)
	path := tarFile(t, "./", entries...)
	assert.Contains(t, r.build("rootfs", "--image", path, "--cold"), "Reading the root filesystem")
	assert.Equal(t, "plain[]", r.sh(r.create("--template", "rootfs"), "cat /etc/note /manifest.json"))
	require.NoError(t, exec.Command("gzip", "-1", path).Run())
	assert.NotContains(t, r.build("rootfs-compressed", "--image", path+".gz", "--cold"), "Reading")

	for why, path := range map[string]string{
		`all its files are under "chroot"`: tarFile(t, "chroot/", entries...),
		"an archive of OCI's layout":       tarFile(t, "", file("oci-layout", "{}"), file("index.json", "{}")),
		"it is empty":                      tarFile(t, ""),
		"is not one image":                 tarFile(t, "", file("manifest.json", "[]")),
	} {
		assert.Contains(t, r.refused("template", "build", "broken", "--image", path), why)
	}
}
