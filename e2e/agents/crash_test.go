package agents

import (
	"bufio"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/coppice/coppice/e2e/stack"
)

// The script asks for a session's sandbox to be killed by printing its id.
func TestE2BAndMCPAreToldOfCrashesAndFailedPauses(t *testing.T) {
	r := newRig(t)
	script := r.program(tool("python", "clients", "bin", "python"), "testdata/crashes.py", stack.Isolation())
	var failure strings.Builder
	script.Stderr = &failure
	answers, err := script.StdinPipe()
	require.NoError(t, err)
	output, err := script.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, script.Start())
	var last string
	for lines := bufio.NewScanner(output); lines.Scan(); {
		if last = lines.Text(); last == "passed" {
			break
		}
		sandboxes, err := r.SandboxesOf(last)
		require.NoError(t, err)
		require.Len(t, sandboxes, 1)
		for _, pid := range sandboxes[0].PIDs {
			_ = syscall.Kill(pid, syscall.SIGKILL) // Some end with the first.
		}
		fmt.Fprintln(answers)
	}
	require.NoError(t, script.Wait(), failure.String())
	requirePassed(t, last)
}
