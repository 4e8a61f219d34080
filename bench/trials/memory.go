package trials

import (
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/docker/go-units"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/bench/report"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

//go:embed memory.py
var memory string

// sessionWithMemory makes a session with a process that holds size random bytes. Its changes
// are a "run" or "scattered".
func sessionWithMemory(b *rig.Bench, size int, changes string) (string, error) {
	id, err := b.Subject(uint64(size)+512*units.MiB, withoutTicks)
	if err != nil {
		return "", err
	}
	return id, startScript(b, id, memory, fmt.Sprint(size), changes)
}

func changeAndSnapshot(b *rig.Bench, id string, stored bool) (*v1.Snapshot, error) {
	if err := askForChange(b, id); err != nil {
		return nil, err
	}
	response, err := b.Snapshots.CreateSnapshot(b.Ctx, &v1.CreateSnapshotRequest{Session: id, Kind: v1.SnapshotKind_SNAPSHOT_KIND_FULL, WaitStored: stored})
	return response.GetSnapshot(), err
}

// pauseWith measures how long a full snapshot stops a session, as its node times that.
func pauseWith(size int) func(*rig.Bench) (report.Comparison, error) {
	return func(b *rig.Bench) (report.Comparison, error) {
		const rounds = 3
		id, err := sessionWithMemory(b, size, "run")
		if err != nil {
			return report.Comparison{}, err
		}
		var pauses, writes []time.Duration
		for range rounds {
			taken, err := changeAndSnapshot(b, id, false)
			if err != nil {
				return report.Comparison{}, err
			}
			_, deleteErr := b.Snapshots.DeleteSnapshot(b.Ctx, &v1.DeleteSnapshotRequest{Session: id, Snapshot: taken.GetId()})
			took, err := b.WriteAndSync(size)
			if err := errors.Join(err, deleteErr); err != nil {
				return report.Comparison{}, err
			}
			pauses, writes = append(pauses, taken.GetPause().AsDuration()), append(writes, took)
		}
		return report.CompareMedians(pauses, "write and fsync "+units.BytesSize(float64(size)), writes), nil
	}
}

// storedHistory measures all that a run of full snapshots adds to the bucket.
func storedHistory(changes string) func(*rig.Bench) (report.Comparison, error) {
	return func(b *rig.Bench) (report.Comparison, error) {
		const snapshots, size = 60, 512 * units.MiB
		id, err := sessionWithMemory(b, size, changes)
		before := objects(b)
		for i := 0; i < snapshots && err == nil; i++ {
			_, err = changeAndSnapshot(b, id, true)
		}
		var added int64
		for path, size := range objects(b) {
			if _, old := before[path]; !old {
				added += size
			}
		}
		return report.Compare("MiB", float64(added)/units.MiB, "the process's bytes", size/units.MiB), err
	}
}

// objects returns the sizes of the bucket's files. Those of other rows may be vanishing.
func objects(b *rig.Bench) map[string]int64 {
	sizes := map[string]int64{}
	_ = filepath.WalkDir(b.Config.Snapshotter.StateDir, func(path string, entry fs.DirEntry, _ error) error {
		if entry != nil && !entry.IsDir() {
			if info, err := entry.Info(); err == nil {
				sizes[path] = info.Size()
			}
		}
		return nil
	})
	return sizes
}
