package main

import (
	"bytes"
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/coppice/coppice/"

// serverPackages are prefixes of import paths that only a host needs.
var serverPackages = []string{
	module + "cmd/coppice/internal/stack", module + "internal/config", module + "internal/rpc", module + "plugins",
	"github.com/open-policy-agent/", "github.com/redis/", "github.com/aws/", "github.com/hashicorp/", "github.com/prometheus/",
}

// A cross-compilation with an empty cache takes minutes, so this test only type-checks: all of
// Coppice's code, and the declarations of its dependencies. `make dist` does compile.
func TestTheClientBuildsForOtherSystemsWithoutServerCode(t *testing.T) {
	for system, arch := range map[string]string{"darwin": "arm64", "windows": "amd64"} {
		t.Run(system, func(t *testing.T) {
			t.Parallel()
			checked := map[string]*types.Package{"unsafe": types.Unsafe}
			files := token.NewFileSet()
			for _, listed := range listDependencies(t, system, arch) {
				for _, prefix := range serverPackages {
					assert.False(t, strings.HasPrefix(listed.ImportPath, prefix), "the client imports %s", listed.ImportPath)
				}
				if checked[listed.ImportPath] == nil {
					checked[listed.ImportPath] = typeCheck(t, files, listed, arch, checked)
				}
			}
			require.Contains(t, checked, module+"cmd/coppice")
		})
	}
}

// listedPackage is part of what `go list -json` prints.
type listedPackage struct {
	ImportPath, Dir string
	GoFiles         []string
	// ImportMap resolves the imports that the standard library vendors.
	ImportMap map[string]string
}

// listDependencies returns this program's packages, each after those that it imports.
func listDependencies(t *testing.T, system, arch string) (packages []listedPackage) {
	var stderr strings.Builder
	list := exec.Command("go", "list", "-deps", "-json=ImportPath,Dir,GoFiles,ImportMap", ".")
	list.Env, list.Stderr = append(os.Environ(), "GOOS="+system, "GOARCH="+arch, "CGO_ENABLED=0"), &stderr
	stdout, err := list.Output()
	require.NoError(t, err, stderr.String())
	for decoder := json.NewDecoder(bytes.NewReader(stdout)); decoder.More(); {
		var listed listedPackage
		require.NoError(t, decoder.Decode(&listed))
		packages = append(packages, listed)
	}
	return packages
}

func typeCheck(t *testing.T, files *token.FileSet, listed listedPackage, arch string, checked map[string]*types.Package) *types.Package {
	var parsed []*ast.File
	for _, name := range listed.GoFiles {
		file, err := parser.ParseFile(files, filepath.Join(listed.Dir, name), nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		parsed = append(parsed, file)
	}
	config := types.Config{
		IgnoreFuncBodies: !strings.HasPrefix(listed.ImportPath, module),
		Sizes:            types.SizesFor("gc", arch),
		Importer:         importer{listed.ImportMap, checked},
	}
	result, err := config.Check(listed.ImportPath, files, parsed, nil)
	require.NoError(t, err)
	return result
}

type importer struct {
	renamed map[string]string
	checked map[string]*types.Package
}

func (i importer) Import(path string) (*types.Package, error) {
	if renamed, ok := i.renamed[path]; ok {
		path = renamed
	}
	return i.checked[path], nil
}
