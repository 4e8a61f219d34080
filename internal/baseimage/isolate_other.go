//go:build !linux

package baseimage

import (
	"errors"
	"os/exec"
)

// runIsolated fails, because only Linux has mount namespaces.
func runIsolated(*exec.Cmd) error { return errors.ErrUnsupported }
