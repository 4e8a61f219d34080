package main

import (
	"errors"
	"os"
	"syscall"
)

const (
	// ownCopy is where systemd finds this program, whose own file is hidden in the initrd.
	ownCopy = "/run/nested"
	// Without its default dependencies, the unit starts none of the services that this host's /etc enables.
	jobUnit = `[Unit]
DefaultDependencies=no

[Service]
ExecStart=` + ownCopy + `
StandardOutput=file:/dev/console
TasksMax=infinity
`
)

// becomeSystemd makes systemd the machine's init, with the job as its only service.
func becomeSystemd() error {
	program, err := os.ReadFile("/proc/self/exe")
	err = errors.Join(err, os.WriteFile(ownCopy, program, 0o755),
		os.MkdirAll("/run/systemd/system", 0o755), os.WriteFile("/run/systemd/system/job.service", []byte(jobUnit), 0o644))
	if err != nil {
		return err
	}
	const systemd = "/usr/lib/systemd/systemd"
	return syscall.Exec(systemd, []string{systemd, "--unit=job.service", "--show-status=no"}, nil)
}
