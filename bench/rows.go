package main

import (
	"os"
	"time"

	"github.com/docker/go-units"

	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// What a session holds when it is snapshotted, forked or suspended.
const (
	memoryInUse = 32 * units.MiB
	diskInUse   = 8 * units.MiB
)

// row is one line of the results.
type row struct {
	name     string
	sample   sample
	baseline baseline
	// target is the highest ratio of medians that will do. Zero means that there is none.
	target float64
	// slow rows get fewer samples.
	slow bool
	// showPool reports how the warm pool served the row's creates.
	showPool bool
}

var rows = []row{
	{name: "create-warm", sample: createAndRun(nil), baseline: runscDo, target: 0.25, showPool: true},
	{name: "create-miss", sample: createAndRun(&v1.Size{MemoryBytes: 513 * units.MiB}), baseline: runscDo, slow: true, showPool: true},
	{name: "exec", sample: inSession(execTrue), baseline: runscDo, slow: true},
	{name: "snapshot-disk", sample: inUsedSession(snapshot(v1.SnapshotKind_SNAPSHOT_KIND_DISK)), baseline: syncedWrite(diskInUse), slow: true},
	{name: "snapshot-full", sample: inUsedSession(snapshot(v1.SnapshotKind_SNAPSHOT_KIND_FULL)), baseline: syncedWrite(diskInUse + memoryInUse), slow: true},
	{name: "fork", sample: inUsedSession(fork), baseline: runscDo, slow: true},
	{name: "suspend", sample: inUsedSession(suspend), baseline: syncedWrite(diskInUse + memoryInUse), slow: true},
	{name: "restore", sample: inUsedSession(restore(false)), baseline: runscDo, slow: true},
	{name: "restore-fetched", sample: inUsedSession(restore(true)), baseline: runscDo, slow: true},
}

func createAndRun(size *v1.Size) sample {
	return func(b *bench) (time.Duration, error) {
		var id string
		took, err := timed(func() (err error) {
			if id, err = b.create(size); err != nil {
				return err
			}
			return b.exec(id, "true")
		})
		if err != nil {
			return 0, err
		}
		return took, b.remove(id)
	}
}

func execTrue(b *bench, id string) (time.Duration, error) {
	return timed(func() error { return b.exec(id, "true") })
}

func snapshot(kind v1.SnapshotKind) func(*bench, string) (time.Duration, error) {
	return func(b *bench, id string) (time.Duration, error) {
		return timed(func() error {
			_, err := b.Snapshots.CreateSnapshot(b.ctx, &v1.CreateSnapshotRequest{Session: id, Kind: kind})
			return err
		})
	}
}

func fork(b *bench, id string) (time.Duration, error) {
	var response *v1.ForkSessionResponse
	took, err := timed(func() (err error) {
		if response, err = b.Sessions.ForkSession(b.ctx, &v1.ForkSessionRequest{Session: id}); err != nil {
			return err
		}
		return b.exec(response.GetSessions()[0].GetId(), "true")
	})
	if err != nil {
		return 0, err
	}
	return took, b.remove(response.GetSessions()[0].GetId())
}

func suspend(b *bench, id string) (time.Duration, error) {
	return timed(func() error {
		_, err := b.Sessions.SuspendSession(b.ctx, &v1.SuspendSessionRequest{Session: id})
		return err
	})
}

// restore starts from the node's own copy of the snapshot, or fetches it as another node would.
func restore(fetch bool) func(*bench, string) (time.Duration, error) {
	return func(b *bench, id string) (time.Duration, error) {
		_, err := suspend(b, id)
		if err == nil && fetch {
			err = os.RemoveAll(b.Volume("snapshots", id))
		}
		if err != nil {
			return 0, err
		}
		return timed(func() error {
			if _, err := b.Sessions.RestoreSession(b.ctx, &v1.RestoreSessionRequest{Session: id}); err != nil {
				return err
			}
			return b.exec(id, "true")
		})
	}
}
