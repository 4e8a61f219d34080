// Package sandbox manages the life of one sandbox. It assembles a sandbox from a disk, a
// network slot, a control group and a guest channel, has the isolation driver run it, and
// pauses, captures, fences and destroys it.
//
// The package reaches the kernel only through the interfaces in this file, the driver's
// gRPC client and volume.Filesystem. Package fake implements them all for tests.
package sandbox

import (
	"context"
	"time"

	"google.golang.org/grpc"

	"github.com/coppice/coppice/internal/cgroup"
	"github.com/coppice/coppice/internal/config"
	gatewayv1 "github.com/coppice/coppice/proto/coppice/gateway/v1"
	guestv1 "github.com/coppice/coppice/proto/coppice/guest/v1"
	isolationv1 "github.com/coppice/coppice/proto/coppice/isolation/v1"
	"github.com/coppice/coppice/services/node/internal/driver"
	"github.com/coppice/coppice/services/node/internal/runtimes"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Host holds what all the sandboxes of a node share.
type Host struct {
	Config   config.Node
	Volume   *volume.Volume
	Driver   *driver.Driver
	Runtimes *runtimes.Store
	Cgroups  Cgroups
	Network  Network
	// ListenForGuest opens the channel that a guest daemon connects to at a socket path.
	ListenForGuest func(path string) (GuestChannel, error)
	// CACertificate returns the gateway's CA certificate, which guests must trust.
	CACertificate func(context.Context) ([]byte, error)
	// InFleet is true if the node belongs to a fleet, where sandboxes run only under a lease.
	InFleet bool
	// ReportRequests receives a value from RequestReport. It needs a buffer of one.
	ReportRequests chan struct{}
	// FinalReadings collects the usage of sandboxes as they end.
	FinalReadings ReadingQueue
}

// RequestReport asks for the node's next report to be sent at once.
func (h *Host) RequestReport() {
	select {
	case h.ReportRequests <- struct{}{}:
	default:
	}
}

// Cgroups manages one control group for each sandbox id. cgroup.Tree implements it.
type Cgroups interface {
	// Create makes a group and returns its directory in each hierarchy.
	Create(id string, limits cgroup.Limits) (dirs []string, err error)
	CPUTime(id string) (time.Duration, error)
	// DirtyBytes is how much the group has written that is still only in the page cache.
	DirtyBytes(id string) uint64
	// OutOfMemory reports whether the kernel's OOM killer has killed a process of the group.
	OutOfMemory(id string) bool
	// Remove kills the group's processes and removes it. A missing group is not an error.
	Remove(id string) error
	List() ([]string, error)
}

// Network manages one network slot for each sandbox id. Package network implements it.
type Network interface {
	Create(id string) (*isolationv1.Network, error)
	// Listen opens the sockets that receive all of the slot's traffic.
	Listen(id string) (Listeners, error)
	// ResetConnections resets those of a guest's TCP connections that have no peer in the slot.
	ResetConnections(ctx context.Context, id string, connections []*guestv1.Connection) error
	// Remove frees a slot. A missing slot is not an error.
	Remove(id string) error
}

// Listeners are the sockets that receive a sandbox's traffic. Connections queue in them
// until the gateway is attached.
type Listeners interface {
	// Attach passes the sockets to the gateway, which serves them until the uptime
	// leaseEnd. Zero means no limit.
	Attach(rules *gatewayv1.Rules, leaseEnd time.Duration) (Attachment, error)
	Close()
}

// Attachment is the gateway's service of one sandbox. Closing it cuts the sandbox's egress.
type Attachment interface {
	Configure(ctx context.Context, rules *gatewayv1.Rules) error
	RenewLease(leaseEnd time.Duration) error
	// NextState waits until the guest's first request begins or its last one ends. It
	// returns an error once the attachment has ended.
	NextState() (requestInFlight bool, err error)
	Close() error
}

// GuestChannel is the connection to a guest daemon. channel.Channel implements it.
type GuestChannel interface {
	// Conn waits for the guest to connect, and returns the connection for one call. If
	// that call is disconnected, undelivered reports whether the guest never received it.
	Conn(ctx context.Context) (conn grpc.ClientConnInterface, undelivered func() bool, err error)
	// Drop closes the current connection, so that calls wait for the guest to reconnect.
	Drop()
	Close()
}
