package baseimage

import (
	"context"
	"crypto/sha256"
	"embed"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/docker/go-units"
)

// Variant is the base image with additional packages, and the settings of a template built from it.
type Variant struct {
	packages string
	// suite is the release of Debian, if it is not the base image's.
	suite string
	// program names an embedded directory to install in /usr/local/lib, if any.
	program      string
	Start, Ready []string
	MemoryBytes  uint64
}

//go:embed interpreter/*.py
var programs embed.FS

var variants = map[string]Variant{
	"browser": {packages: "chromium,fonts-dejavu-core,nodejs,npm", MemoryBytes: 2 * units.GiB},
	"code-interpreter-v1": {
		// munkres satisfies a dependency of matplotlib that would otherwise install SciPy and a compiler.
		packages: "python3-ipython,python3-matplotlib,python3-matplotlib-inline,python3-munkres,python3-pandas", program: "interpreter",
		Start: []string{"python3", "/usr/local/lib/interpreter/server.py"}, Ready: []string{"curl", "-sSf", "http://127.0.0.1:49999/health"},
		MemoryBytes: units.GiB,
	},
	"docker": {
		// Debian 12 has neither buildx nor version 2 of Compose.
		packages: "crun,docker-buildx,docker-cli,docker-compose,docker.io,xz-utils", suite: "trixie",
		// The guest daemon's program sets Docker up for the kernel that it finds.
		Start: []string{"sudo", "/proc/1/exe", "dockerd"}, Ready: []string{"docker", "version"},
		MemoryBytes: 2 * units.GiB,
	},
}

// Variants lists the names that EnsureVariant accepts.
func Variants() []string { return slices.Sorted(maps.Keys(variants)) }

// EnsureVariant builds a variant unless cacheDir has it, and returns the path of its tar archive.
func EnsureVariant(ctx context.Context, cacheDir, name string, log io.Writer) (Variant, string, error) {
	variant, ok := variants[name]
	if !ok {
		return variant, "", fmt.Errorf("the template %q needs a source: use --image, --dockerfile or --session. There are built-in recipes only for %s", name, strings.Join(Variants(), ", "))
	}
	if runtime.GOOS != "linux" {
		return variant, "", fmt.Errorf("the template %s is built from Debian's packages, which needs Linux: run this command on a Coppice host", name)
	}
	files, _ := fs.Glob(programs, variant.program+"/*")
	sum := sha256.New()
	fmt.Fprint(sum, recipe, variant.packages, variant.suite)
	for _, file := range files {
		text, _ := programs.ReadFile(file)
		fmt.Fprintf(sum, "%s %q", file, text)
	}
	path := filepath.Join(cacheDir, fmt.Sprintf("%s-%x.tar", name, sum.Sum(nil)[:6]))
	if _, err := os.Stat(path); err != nil && os.Geteuid() != 0 {
		return variant, "", fmt.Errorf("the template %s is built from Debian's packages on this host, which needs root: use sudo", name)
	}
	return variant, path, ensure(ctx, path, log, func(scratch string) ([]string, error) {
		extra := filepath.Join(scratch, "extra")
		err := os.Mkdir(extra, 0o755)
		if variant.program != "" && err == nil {
			program, _ := fs.Sub(programs, variant.program)
			err = os.CopyFS(filepath.Join(extra, variant.program), program)
		}
		return []string{variant.packages, extra, variant.suite}, err
	})
}
