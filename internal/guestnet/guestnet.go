// Package guestnet defines the addresses on a sandbox's network link. Every guest has the same
// ones, so a snapshot can be restored in any network slot. They can never change, because suspended
// sessions hold them in memory.
//
// It is separate from sandboxnet so that the guest daemon links none of the host's network code.
package guestnet

import "net/netip"

var (
	// Guest is the sandbox's address. The shared address space of RFC 6598 is
	// unlikely to clash with anything that a guest sets up for itself.
	Guest = netip.MustParsePrefix("100.64.0.2/30")
	// Gateway is the guest's default route and name server.
	Gateway = netip.MustParsePrefix("100.64.0.1/30")
)

// The hardware addresses of the two ends, both locally administered.
const (
	GuestMAC   = "02:c0:99:1c:e0:02"
	GatewayMAC = "02:c0:99:1c:e0:01"
)

// MaxConnections limits how many of a restored guest's stale connections are reset at once. The
// rest are reset when they next send.
const MaxConnections = 4096
