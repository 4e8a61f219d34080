package initrd

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Modules returns the files of the named modules and of those that they need, in
// the order to load them. dir is a kernel's folder in /lib/modules. Modules that
// are built in are left out.
func Modules(dir string, names ...string) ([]string, error) {
	dependencies, err := os.ReadFile(filepath.Join(dir, "modules.dep"))
	if err != nil {
		return nil, fmt.Errorf("%w: name a folder such as /lib/modules/VERSION, on which depmod has run", err)
	}
	builtIn, err := os.ReadFile(filepath.Join(dir, "modules.builtin"))
	if err != nil {
		return nil, err
	}
	// Each line lists a module and all its dependencies, in reverse load order.
	needs := map[string][]string{}
	for line := range strings.Lines(string(dependencies)) {
		if files := strings.Fields(strings.Replace(line, ":", " ", 1)); len(files) > 0 {
			needs[moduleName(files[0])] = files
		}
	}
	for file := range strings.FieldsSeq(string(builtIn)) {
		needs[moduleName(file)] = nil
	}

	var ordered []string
	for _, name := range names {
		files, known := needs[moduleName(name)]
		if !known {
			return nil, fmt.Errorf("the kernel of %s has no module %q, built in or not", dir, name)
		}
		for _, file := range slices.Backward(files) {
			if path := filepath.Join(dir, file); !slices.Contains(ordered, path) {
				ordered = append(ordered, path)
			}
		}
	}
	return ordered, nil
}

func moduleName(file string) string {
	name, _, _ := strings.Cut(filepath.Base(file), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}
