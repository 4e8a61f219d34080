// Package e2b times calls of E2B's own Python SDK against a stack.
package e2b

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/coppice/coppice/e2e/stack"
)

//go:embed driver.py
var driver string

// SDK is a Python process that holds one sandbox of the base template.
type SDK struct {
	// SandboxID is also the id of the sandbox's session.
	SandboxID string

	python *exec.Cmd
	input  io.WriteCloser
	output io.Reader
}

// Start starts the SDK, which knows of the stack only by its client.env.
func Start(ctx context.Context, s *stack.Stack) (*SDK, error) {
	env, err := os.ReadFile(filepath.Join(s.DataDir, "client.env"))
	if err != nil {
		return nil, err
	}
	sdk := &SDK{python: exec.CommandContext(ctx, filepath.Join(stack.Checkout(), ".tools", "python", "clients", "bin", "python"), "-c", driver)}
	sdk.python.Env, sdk.python.Stderr = strings.Fields(string(env)), os.Stderr
	if sdk.input, err = sdk.python.StdinPipe(); err != nil {
		return nil, err
	}
	if sdk.output, err = sdk.python.StdoutPipe(); err != nil {
		return nil, err
	}
	if err := sdk.python.Start(); err != nil {
		return nil, fmt.Errorf("%w: run `make bench-deps` first", err)
	}
	if _, err := fmt.Fscanln(sdk.output, &sdk.SandboxID); err != nil {
		return nil, errors.Join(fmt.Errorf("E2B's SDK created no sandbox: %w", err), sdk.Close())
	}
	return sdk, nil
}

// Run runs Python code, and returns how long it took there. The code has the names sandbox and
// Sandbox, and those that earlier code has set. It must not print.
func (s *SDK) Run(code string) (took time.Duration, err error) {
	if err = json.NewEncoder(s.input).Encode(code); err == nil {
		_, err = fmt.Fscanln(s.output, &took)
	}
	if err != nil {
		return 0, fmt.Errorf("E2B's SDK failed at %q: %w", code, err)
	}
	return took, nil
}

// Close deletes the sandbox, and ends the process.
func (s *SDK) Close() error { return errors.Join(s.input.Close(), s.python.Wait()) }
