//go:build long

package e2e

import (
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/baseimage"
	"github.com/coppice/coppice/internal/testbed"
)

// These need the checkout, make and Go.
func TestInstalledProgramsNeedNoCheckout(t *testing.T) {
	t.Parallel()
	makeTarget := func(t *testing.T, args ...string) {
		testbed.Run(t, "make", append([]string{"-C", stack.Checkout(), "--old-file=build"}, args...)...)
	}
	for name, install := range map[string]func(t *testing.T, dir string) (program string){
		"install": func(t *testing.T, dir string) string {
			makeTarget(t, "install", "DESTDIR="+dir, "PREFIX=/opt")
			return filepath.Join(dir, "opt", "bin", "coppice")
		},
		"dist": func(t *testing.T, dir string) string {
			makeTarget(t, "dist-host")
			testbed.Run(t, "tar", "-C", dir, "-xf", filepath.Join(stack.Checkout(), "dist", "coppice-linux-"+runtime.GOARCH+".tar.gz"))
			return filepath.Join(dir, "coppice", "coppice")
		},
	} {
		t.Run(name, func(t *testing.T) {
			hide := `mount -t tmpfs empty "$1"; cd /; test ! -e "$1/bin"`
			if name == "dist" {
				// The tarball brings the base template.
				hide += "; mount -t tmpfs empty " + baseimage.CacheDir + "; mount --bind /dev/null /usr/bin/mmdebstrap"
			}
			r := private(t, stack.Options{
				Program:  install(t, t.TempDir()),
				Wrapper:  namespace(t, "mount", hide, stack.Checkout()),
				Settings: map[string]any{"node.pool_size": 0},
			})
			assert.Equal(t, "42", r.cli("run", "--", "python3", "-c", "print(6*7)"))
		})
	}
}
