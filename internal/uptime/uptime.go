// Package uptime is the clock of leases. All the processes of a host share it, nobody can
// set it, and unlike Go's monotonic clock it counts the time that the host has slept.
package uptime

import (
	"time"

	"golang.org/x/sys/unix"
)

// Now is how long ago the host booted.
func Now() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // Linux has had it since 2.6.39.
	return time.Duration(now.Nano())
}
