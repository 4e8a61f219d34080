// Package stack runs all of Coppice on one machine: up, down and doctor.
package stack

import "github.com/spf13/cobra"

// Commands returns the commands that manage a stack.
func Commands() []*cobra.Command {
	return nil
}
