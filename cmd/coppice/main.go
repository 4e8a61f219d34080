// Coppice is the command line of Coppice: it runs a stack, and uses one.
package main

import (
	"os"

	"github.com/coppice/coppice/cmd/coppice/internal/cli"
	"github.com/coppice/coppice/cmd/coppice/internal/stack"
)

// version is set by the build, with -X main.version.
var version = "dev"

func main() {
	os.Exit(cli.Main(version, stack.Commands()))
}
