package isolationtest

import (
	"os"
	"path/filepath"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/coppice/coppice/internal/testbed"
)

// copyRuntime copies the installed build, as a node does.
func (h *host) copyRuntime() string {
	dir := h.newDir()
	for name, path := range h.described.GetRuntime().GetFiles() {
		require.Regexp(h.t, `^(\w[\w.-]{0,63}/)?\w[\w.-]{0,63}$`, name)
		require.True(h.t, filepath.IsAbs(path), path)
		testbed.Run(h.t, "install", "-D", "--mode=555", path, filepath.Join(dir, name))
	}
	return dir
}

// A driver need not list its runtime's files. If it does, a copy of them in any directory must
// work.
func testCopiedRuntime(h *host) {
	if len(h.described.GetRuntime().GetFiles()) == 0 {
		return
	}
	without := h.prepare(h.image)
	without.request.RuntimeDir = h.newDir()
	h.requireCode(codes.FailedPrecondition, without.tryStart())

	original := h.prepare(h.image)
	original.request.RuntimeDir = h.copyRuntime()
	token := original.start().startTokenHolder()
	h.killPlugin()
	taken := original.snapshot()
	original.destroy()
	require.NoError(h.t, os.RemoveAll(original.request.GetRuntimeDir()))

	restored := h.prepareRestore(taken)
	restored.request.RuntimeDir = h.copyRuntime()
	assert.Equal(h.t, token+" 2", restored.start().askTokenHolder())
}
