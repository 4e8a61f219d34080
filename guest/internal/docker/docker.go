// Package docker makes an unmodified Docker work in a sandbox. `/proc/1/exe dockerd` starts Docker's
// daemon, which then runs the guest daemon's program in place of runc and docker-proxy. Templates
// store that command, so it can never change. docs/docker.md describes the result.
package docker

import (
	"log"
	"os"
	"path/filepath"
)

// Main runs the program that the command line names and exits, or returns if it names none.
func Main() {
	name, args := filepath.Base(os.Args[0]), os.Args[1:]
	if len(args) > 0 && args[0] == "dockerd" {
		name, args = args[0], args[1:]
	}
	var run func(args []string) error
	switch name {
	case "dockerd":
		run = startDaemon
	case runtimeName:
		run = runRuntime
	case proxyName:
		run = runProxy
	case tracerName:
		run = runTracer
	default:
		return
	}
	log.SetFlags(0)
	log.SetPrefix("coppice " + name + ": ")
	if err := run(args); err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}
