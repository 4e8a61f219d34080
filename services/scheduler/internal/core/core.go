// Package core connects the parts of a scheduler that work on sessions, and runs their background loops.
package core

import (
	"context"
	"time"

	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/ids"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	"github.com/coppice/coppice/services/scheduler/internal/background"
	"github.com/coppice/coppice/services/scheduler/internal/drain"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/garbage"
	"github.com/coppice/coppice/services/scheduler/internal/lifecycle"
	"github.com/coppice/coppice/services/scheduler/internal/policies"
	"github.com/coppice/coppice/services/scheduler/internal/reconcile"
	"github.com/coppice/coppice/services/scheduler/internal/revocation"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/snapshots"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/templates"
	"github.com/coppice/coppice/services/scheduler/internal/warming"
)

// Peers is the clients of the other services on the scheduler's host.
type Peers struct {
	Grants        credentialsv1.GrantServiceClient
	OwnKeys       credentialsv1.OwnKeyServiceClient
	Storage       snapshotterv1.SnapshotterServiceClient
	BucketRecords snapshotterv1.BucketRecordServiceClient
}

// Core is those parts. None of them depends on one that is listed after it.
type Core struct {
	Snapshots   *snapshots.Manager
	Policies    *policies.Manager
	Runner      *lifecycle.Runner
	Sessions    *sessions.Manager
	Templates   *templates.Manager
	Garbage     *garbage.Collector
	Revocations *revocation.Manager
	Drainer     *drain.Drainer
	Reconciler  *reconcile.Reconciler
	Warming     *warming.Adviser

	store *store.Store
	fleet *fleet.Fleet
}

// New returns a core whose operations and jobs stop when lifetime ends.
func New(lifetime context.Context, db *store.Store, nodes *fleet.Fleet, peers Peers, settings config.Scheduler) *Core {
	jobs := background.New(lifetime)
	keys := &revocation.Keys{Service: peers.OwnKeys, Jobs: jobs}
	c := &Core{store: db, fleet: nodes}
	c.Snapshots = &snapshots.Manager{Store: db, Fleet: nodes, Jobs: jobs, Storage: peers.Storage, BucketRecords: peers.BucketRecords}
	c.Policies = &policies.Manager{Store: db, Fleet: nodes, Grants: peers.Grants}
	c.Runner = &lifecycle.Runner{
		ID: ids.Scheduler.New(), Store: db, Fleet: nodes, Jobs: jobs, Snapshots: c.Snapshots, Policies: c.Policies,
		BucketRecords: peers.BucketRecords, CheckKeyRevoked: keys.CheckRevoked,
	}
	c.Sessions = &sessions.Manager{
		Store: db, Fleet: nodes, Jobs: jobs, Runner: c.Runner, Snapshots: c.Snapshots, Policies: c.Policies,
		Defaults: settings, CheckKeyRevoked: keys.CheckRevoked,
	}
	c.Templates = &templates.Manager{
		Store: db, Fleet: nodes, Jobs: jobs, Sessions: c.Sessions, Snapshots: c.Snapshots,
		DefaultSize: sessions.DefaultSize(settings), CheckKeyRevoked: keys.CheckRevoked,
	}
	c.Garbage = &garbage.Collector{Store: db, Fleet: nodes, Jobs: jobs, Runner: c.Runner, Storage: peers.Storage}
	c.Revocations = &revocation.Manager{Keys: keys, Store: db, Fleet: nodes, Runner: c.Runner, Snapshots: c.Snapshots, Storage: peers.Storage}
	c.Drainer = &drain.Drainer{Store: db, Fleet: nodes, Jobs: jobs, Runner: c.Runner, Snapshots: c.Snapshots, Storage: peers.Storage}
	c.Warming = &warming.Adviser{Store: db, Fleet: nodes, Pins: settings.WarmTemplates, CheckKeyRevoked: keys.CheckRevoked}
	c.Reconciler = &reconcile.Reconciler{
		Store: db, Fleet: nodes, Jobs: jobs, Runner: c.Runner, Sessions: c.Sessions, Snapshots: c.Snapshots, Policies: c.Policies,
		Templates: c.Templates, Drainer: c.Drainer, Settings: settings, StartTime: time.Now(), CheckKeyRevoked: keys.CheckRevoked,
	}
	return c
}
