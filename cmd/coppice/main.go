// Coppice is the command line of Coppice. It is a client of the public API and, on Linux,
// also runs a stack.
package main

import (
	"os"

	"github.com/coppice/coppice/cmd/coppice/internal/cli"
)

// version is set by the build, with -X main.version.
var version = "dev"

func main() {
	os.Exit(cli.Main(version))
}
