// Package autosnapshot takes ticks, the automatic snapshots of a node's sandboxes, and reports
// them to the schedulers in batches.
//
// A tick needs no scheduler. From the moment it begins it is in the outbox, which survives a
// restart of the node. It leaves the outbox when a scheduler says that it has recorded the
// tick in the session's history, or that it never will. In the second case the node removes
// the snapshot, since no record would ever lead to its removal.
//
// A scheduler that snapshots or resumes a sandbox, or finds it crashed, must record the earlier
// ticks first. The node's replies to those calls therefore include the unreported ticks.
package autosnapshot

import (
	"context"
	"sync"
	"time"

	nodev1 "github.com/coppice/coppice/proto/coppice/node/v1"
	"github.com/coppice/coppice/services/node/internal/registry"
	"github.com/coppice/coppice/services/node/internal/volume"
)

// Service takes and reports the ticks of one node.
type Service struct {
	nodeID string
	node   node
	outbox *outbox
}

// New returns the node's service. It picks up the ticks that the last run left unreported.
func New(nodeID string, sandboxes *registry.Registry, vol *volume.Volume) (*Service, error) {
	return newService(nodeID, localNode{sandboxes, vol}, vol.TicksDir())
}

func newService(nodeID string, node node, dir string) (*Service, error) {
	outbox, err := openOutbox(dir)
	return &Service{nodeID: nodeID, node: node, outbox: outbox}, err
}

// Run takes and reports ticks until ctx ends.
func (s *Service) Run(ctx context.Context, fleet nodev1.FleetServiceClient) {
	var loops sync.WaitGroup
	loops.Go(func() { (&timer{list: s.node.list, tick: s.tick}).run(ctx) })
	loops.Go(func() { s.reportLoop(ctx, fleet) })
	loops.Wait()
}

// Unreported returns the sandbox's ticks that no scheduler has acknowledged, oldest first.
func (s *Service) Unreported(ref *nodev1.SandboxRef) []*nodev1.Tick {
	return s.describe(s.outbox.of(keyOf(ref)))
}

// UnreportedBefore returns those of Unreported that belong before a snapshot in the history.
func (s *Service) UnreportedBefore(ref *nodev1.SandboxRef, snapshotTime time.Time) []*nodev1.Tick {
	ticks := s.Unreported(ref)
	for i, tick := range ticks {
		if tick.GetInfo().GetTime().AsTime().After(snapshotTime) {
			return ticks[:i]
		}
	}
	return ticks
}

// UnreportedBeforeResume returns Unreported up to the last tick of the sandbox while it was paused.
func (s *Service) UnreportedBeforeResume(ref *nodev1.SandboxRef) []*nodev1.Tick {
	ticks := s.Unreported(ref)
	for len(ticks) > 0 && !ticks[len(ticks)-1].GetInfo().GetOfPausedSandbox() {
		ticks = ticks[:len(ticks)-1]
	}
	return ticks
}
