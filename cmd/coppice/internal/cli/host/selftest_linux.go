package host

import (
	"fmt"
	"os"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/coppice/coppice/cmd/coppice/internal/stack"
)

// execSelfTest replaces this process with the self-test. That is a program of its own, so that
// no other command has to load the conformance suite and the benchmark.
func execSelfTest(cmd *cobra.Command, s *stack.Stack) error {
	program := s.InstalledPath("coppice-selftest")
	// Beside the data directory, it measures the disk that the stack uses.
	args := []string{program, "--dir=" + s.DataDir + "-self-test", "--version=" + cmd.Root().Version}
	var refused []string
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		switch flag.Name {
		case "config", "isolation", "json", "timeout-scale":
			args = append(args, "--"+flag.Name+"="+flag.Value.String())
		case "self-test", "data-dir":
		default:
			if flag.Changed {
				refused = append(refused, "--"+flag.Name)
			}
		}
	})
	if len(refused) > 0 {
		return fmt.Errorf("--self-test sets up a stack of its own, so it does not take %s", strings.Join(refused, " or "))
	}
	if err := stack.RequireRoot(); err != nil {
		return err
	}
	err := syscall.Exec(program, args, os.Environ())
	return fmt.Errorf("run %s: %w: Coppice's programs belong side by side, as `make build` and `make install` leave them", program, err)
}
