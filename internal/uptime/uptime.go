// Package uptime is the clock for leases. All processes on a host share it, it cannot be set, and
// unlike Go's monotonic clock it keeps counting while the host is suspended.
package uptime

import (
	"time"

	"golang.org/x/sys/unix"
)

// Now returns the time since the host booted.
func Now() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // Linux has had it since 2.6.39.
	return time.Duration(now.Nano())
}
