package agents

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// dockerfileFlags builds a directory's Dockerfile without a boot.
func dockerfileFlags(dir string, more ...string) []string {
	return append([]string{"--dockerfile", filepath.Join(dir, "Dockerfile"), "--cold"}, more...)
}

// smallImage makes a template with busybox, for builds that need a shell and little else.
func (r *rig) smallImage(name string, config v1.Config) {
	programs, err := busybox("sh", "cat", "ls", "stat", "find", "sort", "touch", "sleep", "grep", "readlink", "mkdir", "ln", "chown", "chmod")
	require.NoError(r.t, err)
	image, err := imageOf(config, programs)
	require.NoError(r.t, err)
	r.build(name, "--image", saved(r.t, image), "--cold", "--disk", "256MiB")
}

// said returns what a build's steps have printed after "said: ".
func said(log string) (lines []string) {
	for _, match := range regexp.MustCompile(`(?m)^said: ?(.*)$`).FindAllStringSubmatch(log, -1) {
		lines = append(lines, match[1])
	}
	return lines
}

func TestMountsAreThereOnlyForTheirStep(t *testing.T) {
	r := newRig(t)
	r.smallImage("mounting", v1.Config{})
	dir := write(t, map[string]string{"src/[id].txt": "bound from the context", "unrelated": "", "Dockerfile": `FROM template://mounting
WORKDIR /app
ARG RUN
RUN --mount=type=cache,target=deps/cache,uid=7,mode=700 --mount=source=src,target=deps --mount=source=src/[id].txt,target=/one/file \
    --mount=type=tmpfs,target=/scratch,size=1m --mount=from=template://mounting,source=/bin,target=/var/tools,rw <<END
set -e
echo said: $(cat deps/*.txt /one/file) $(stat -c '%u %a' deps/cache) $(cat deps/cache/runs) $(stat -f -c %b /scratch) $(readlink /var/tools/sh)
touch deps/denied && exit 1
echo run $RUN was cached >>deps/cache/runs
touch /scratch/a /var/tools/a /var/kept
(while :; do mkdir -p /scratch/late; sleep 0.05; done) >/dev/null 2>&1 &
END
`})
	build := func(run string) []string {
		return said(r.build("mounted", dockerfileFlags(dir, "--build-arg", "RUN="+run)...))
	}
	assert.Equal(t, []string{"bound from the contextbound from the context 7 700 256 busybox"}, build("1"))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "unrelated"), []byte("changed"), 0o644))
	assert.Empty(t, build("1"))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "src/[id].txt"), []byte("edited in the context "), 0o644))
	assert.Equal(t, []string{"edited in the context edited in the context 7 700 run 1 was cached 256 busybox"}, build("1"))

	id := r.create("--template", "mounted")
	assert.Equal(t, "/app /var /var/kept", r.sh(id, "echo $(find /app /var /one /scratch /.coppice* 2>/dev/null | sort)"))
	assert.Empty(t, r.coppice("ls", "-q", "--label", "coppice.build=mounted"))
}
