// Package warming tells nodes what they cannot know about their warm pools: which templates the
// operator has pinned, which have lost their names, and whether the node is being drained.
package warming

import (
	"context"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/rpc"
	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/store"
)

// readTimeout keeps a slow Redis from delaying the response that renews a node's lease.
const readTimeout = time.Second

// Adviser answers the part of a node's report that concerns its pool.
type Adviser struct {
	Store *store.Store
	Fleet *fleet.Fleet
	// Pins is the setting scheduler.warm_templates.
	Pins map[string]int
	// CheckKeyRevoked returns an error if the organisation has revoked its encryption key.
	CheckKeyRevoked func(org string) error

	reads singleflight.Group
}

// Advise returns nil if the records cannot be read.
func (a *Adviser) Advise(ctx context.Context, node *nodev1.NodeStatus) *nodev1.PoolAdvice {
	ctx, cancel := rpc.WithStepTimeout(ctx, readTimeout)
	defer cancel()
	id := node.GetNode().GetId()
	pins, err := a.pinned(ctx)
	if err != nil {
		return nil
	}
	known, _ := a.Fleet.Get(id)
	advice := &nodev1.PoolAdvice{Draining: node.GetLeaving() || known.GetDraining()}
	for _, pin := range pins {
		if arch.Of(pin.GetConfig().GetArchitecture()) != arch.Of(node.GetNode().GetArchitecture()) {
			continue
		}
		// A pin must not spread an organisation's data to nodes that its deletion would not reach.
		if slices.Contains(pin.GetNodes(), id) && a.CheckKeyRevoked(pin.GetOrganisation()) == nil {
			advice.Pinned = append(advice.Pinned, a.poolOf(pin, id))
		}
	}
	if advice.Retired, err = a.retired(ctx, node.GetPools()); err != nil {
		return nil
	}
	return advice
}

type pin struct {
	*store.Template
	count int
}

// pinned reads those of the pinned templates that exist. Concurrent reports share the read.
func (a *Adviser) pinned(ctx context.Context) ([]pin, error) {
	found, err, _ := a.reads.Do("", func() (any, error) {
		var pins []pin
		for setting, count := range a.Pins {
			org, name, _ := strings.Cut(setting, "/")
			if template, err := a.Store.Template(ctx, org, name); err == nil {
				pins = append(pins, pin{template, count})
			} else if status.Code(err) != codes.NotFound {
				return pins, err
			}
		}
		return pins, nil
	})
	return found.([]pin), err
}

// poolOf describes the sandbox that a create at the template's own size would ask of a node.
func (a *Adviser) poolOf(pin pin, node string) *nodev1.WarmPool {
	pool := &nodev1.WarmPool{
		TemplateDigest: pin.GetConfig().GetDigest(), Size: pin.GetSize(), Count: uint32(pin.count),
		Snapshot: pin.SnapshotRef(pin.GetDisk().GetId()), DiskOnly: true,
	}
	if memory := pin.GetMemory(); memory != nil &&
		a.Fleet.CanRun(node, fleet.Requirements{Size: pin.GetSize(), Snapshot: pin.Snapshot(memory), InstalledOnly: fleet.CanReboot(pin.GetConfig())}) {
		pool.Snapshot, pool.DiskOnly = pin.SnapshotRef(memory.GetId()), false
	}
	return pool
}

// retired picks the pools of templates that have no name left. Their snapshots last a while longer.
func (a *Adviser) retired(ctx context.Context, pools []*nodev1.WarmPool) (retired []*nodev1.WarmPool, _ error) {
	owners := map[string][]string{}
	for _, pool := range pools {
		if from := pool.GetSnapshot(); from != nil {
			owners[from.GetOrganisation()] = append(owners[from.GetOrganisation()], from.GetSessionId())
		}
	}
	for org, ids := range owners {
		templates, err := a.Store.Templates(ctx, org, ids...)
		if err != nil {
			return nil, err
		}
		for _, pool := range pools {
			if template := templates[pool.GetSnapshot().GetSessionId()]; template != nil && len(template.GetNames()) == 0 {
				retired = append(retired, pool)
			}
		}
	}
	return retired, nil
}
