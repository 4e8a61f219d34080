//go:build ignore

// Command gvisor-filters compiles gVisor's system call filters, and writes them into the two files
// that its own build generates and its Go module leaves empty. Without them, every sentry and gofer
// compiles its filter as it starts. build-gvisor runs it in a copy of the module.
package main

import (
	"fmt"
	"log"
	"os"
	"regexp"
	"strings"

	"gvisor.dev/gvisor/pkg/seccomp/precompiledseccomp"
	sentry "gvisor.dev/gvisor/runsc/boot/filter/config"
	gofer "gvisor.dev/gvisor/runsc/gofer/fs/filter/config"
)

// unused matches the filters for host networking and for devices, which are most of them.
var unused = regexp.MustCompile(`(HostNetwork|Proxy)=true`)

const source = `package filter

import "gvisor.dev/gvisor/pkg/seccomp/precompiledseccomp"

const PrecompilationDisabledAtBuildTime = false

func ListPrecompiled() []string { return %#v }

func GetPrecompiled(name string) (precompiledseccomp.Program, bool) {
	switch name {
%s	}
	return precompiledseccomp.Program{}, false
}
`

func main() {
	generate("runsc/boot/filter/filter_precompiled.go", sentry.PrecompiledPrograms)
	generate("runsc/gofer/fs/filter/filter_precompiled.go", gofer.PrecompiledPrograms)
}

func generate(path string, compile func() ([]precompiledseccomp.Program, error)) {
	programs, err := compile()
	if err != nil {
		log.Fatal(err)
	}
	var names []string
	var cases strings.Builder
	for _, program := range programs {
		if !unused.MatchString(program.Name) {
			names = append(names, program.Name)
			cases.WriteString(program.SwitchCase("precompiledseccomp"))
		}
	}
	if err := os.WriteFile(path, fmt.Appendf(nil, source, names, &cases), 0o644); err != nil {
		log.Fatal(err)
	}
}
