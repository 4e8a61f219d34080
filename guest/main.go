// Command coppice-guest is PID 1 in every sandbox, and the only way into it. It
// runs commands and moves files for the host; see docs/guest.md.
package main

import (
	"github.com/coppice/coppice/guest/internal/daemon"
	"github.com/coppice/coppice/guest/internal/docker"
)

func main() {
	docker.Main()
	daemon.Main()
}
