package agents

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/coppice/coppice/e2e/stack"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// build returns a build's log.
func (r *rig) build(name string, flags ...string) string {
	r.t.Helper()
	return r.output(r.Command(r.ctx, append([]string{"template", "build", name}, flags...)...))
}

// diskHolds searches the blocks of a session's disk, as root can under Firecracker.
func (r *rig) diskHolds(id, text string) bool {
	sandboxes, err := r.SandboxesOf(id)
	require.NoError(r.t, err)
	disk, err := os.Open(r.Volume("sandboxes", sandboxes[0].ID, "disk", "disk.ext4"))
	require.NoError(r.t, err)
	defer disk.Close()
	for end := int64(0); ; {
		start, err := disk.Seek(end, unix.SEEK_DATA)
		if err != nil {
			require.ErrorIs(r.t, err, unix.ENXIO)
			return false
		}
		end, err = disk.Seek(start, unix.SEEK_HOLE)
		require.NoError(r.t, err)
		data, err := io.ReadAll(io.NewSectionReader(disk, start, end-start))
		require.NoError(r.t, err)
		if bytes.Contains(data, []byte(text)) {
			return true
		}
	}
}

func TestAnImageIsReadOnce(t *testing.T) {
	r := newRig(t)
	programs, err := busybox("sh", "cat")
	require.NoError(t, err)
	image, err := imageOf(v1.Config{Env: []string{"PATH=/bin"}}, programs, []entry{file("note", "read once")})
	require.NoError(t, err)
	dir, err := layout.Write(t.TempDir(), empty.Index)
	require.NoError(t, err)
	require.NoError(t, dir.AppendImage(image))
	assert.Contains(t, r.build("first", "--image", string(dir), "--cold"), "Reading layer 2")
	assert.Contains(t, r.build("first", "--image", string(dir), "--cold", "--no-cache"), "Reading layer 2")

	layers, err := image.Layers()
	require.NoError(t, err)
	for _, layer := range layers {
		digest, err := layer.Digest()
		require.NoError(t, err)
		require.NoError(t, dir.RemoveBlob(digest))
	}
	r.build("second", "--image", string(dir), "--cold", "--memory", "256MiB", "--env", "TASK=2")
	r.coppice("template", "rm", "first")
	r.build("third", "--image", string(dir), "--cold", "--cwd", "/made/here")
	r.coppice("template", "rm", "second")
	assert.Equal(t, "read once /made/here", r.sh(r.create("--template", "third"), "echo $(cat /note) $PWD $TASK"))
}

func TestATemplateHoldsNothingThatItsBuildDeleted(t *testing.T) {
	r := newRig(t)
	image, err := busyboxImage()
	require.NoError(t, err)
	r.build("tools", "--image", saved(t, image), "--cold", "--disk", "256MiB")
	dir := write(t, map[string]string{"token": "a deleted token", "open": "a file that was still open", "kept": "a file that stays", "Dockerfile": `FROM template://tools
USER root
COPY token open kept /
RUN exec 3</open; sleep 600 >/dev/null 2>&1 & busybox rm /token /open
`})
	// The default disk is larger than the steps'. A smaller one must be made anew.
	for size, flags := range map[string][]string{"256MiB": {"--disk", "256MiB"}, "128MiB": {"--disk", "128MiB"}, "default": nil} {
		log := r.build("cleaned", append(flags, "--dockerfile", filepath.Join(dir, "Dockerfile"), "--cold")...)
		if size == "128MiB" || stack.Isolation() != "gvisor" {
			assert.Contains(t, log, "from its files")
		} else {
			assert.NotContains(t, log, "from its files")
		}
		id := r.create("--template", "cleaned")
		session, err := r.Sessions.GetSession(r.ctx, &coppicev1.GetSessionRequest{Session: id})
		require.NoError(t, err)
		usable, err := strconv.Atoi(r.sh(id, "echo $(($(stat -f -c %b*%S /)))"))
		require.NoError(t, err)
		assert.InEpsilon(t, session.GetSession().GetSize().GetDiskBytes(), usable, 0.2, size)
		assert.True(t, r.diskHolds(id, "a file that stays"), size)
		assert.False(t, r.diskHolds(id, "a deleted token"), size)
		assert.False(t, r.diskHolds(id, "a file that was still open"), size)
	}
}

func TestATemplateFromBaseNeedsNoStep(t *testing.T) {
	r := newRig(t)
	dir := write(t, map[string]string{"Dockerfile": "FROM template://base\nENV ONLY=settings"})
	r.build("plain", "--dockerfile", filepath.Join(dir, "Dockerfile"))
	id := r.create("--template", "plain")
	assert.Equal(t, "settings user "+id, r.sh(id, "echo $ONLY $(id -un) $(cat /etc/hostname)"))
}
