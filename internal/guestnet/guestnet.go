// Package guestnet fixes the addresses on a sandbox's wire. Every guest has the
// same ones, so that a snapshot fits any network slot. Suspended sessions hold
// them in memory: they can never change.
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

// MaxConnections is how many of a restored guest's broken connections are reset.
// Any others are when they next send.
const MaxConnections = 4096
