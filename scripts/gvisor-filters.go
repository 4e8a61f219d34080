//go:build ignore

// Command gvisor-filters compiles gVisor's system call filters, and writes them into the two files
// that its own build generates and its Go module leaves empty. Without them, every sentry and gofer
// compiles its filter as it starts. The platforms' filters in the module are those of amd64, so for
// another architecture it replaces them too. build-gvisor runs it in a copy of the module.
package main

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"

	"gvisor.dev/gvisor/pkg/seccomp/precompiledseccomp"
	kvm "gvisor.dev/gvisor/pkg/sentry/platform/kvm/mmapfilter"
	ptrace "gvisor.dev/gvisor/pkg/sentry/platform/ptrace/stubfilter"
	systrap "gvisor.dev/gvisor/pkg/sentry/platform/systrap/stubfilter"
	sentry "gvisor.dev/gvisor/runsc/boot/filter/config"
	gofer "gvisor.dev/gvisor/runsc/gofer/fs/filter/config"
)

// unused matches the filters for host networking and for devices, which are most of them.
var unused = regexp.MustCompile(`(HostNetwork|Proxy)=true`)

const source = `package %s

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
	if runtime.GOARCH != "amd64" {
		generate("pkg/sentry/platform/systrap/stubfilter_precompiled.go", systrap.PrecompiledPrograms)
		generate("pkg/sentry/platform/ptrace/stubfilter_precompiled.go", ptrace.PrecompiledPrograms)
		generate("pkg/sentry/platform/kvm/mmapfilter_precompiled.go", kvm.PrecompiledPrograms)
	}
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
	if err := os.WriteFile(path, fmt.Appendf(nil, source, filepath.Base(filepath.Dir(path)), names, &cases), 0o644); err != nil {
		log.Fatal(err)
	}
}
