//go:build long

package workqueue

import (
	"slices"
	"testing"

	"github.com/coppice/coppice/internal/testbed"
)

// Each master hangs in turn, so the list of organisations and the subscription fail at some time too.
func TestAHungShardDelaysOnlyItsOwnOrganisations(t *testing.T) {
	for shard := range 3 {
		t.Run("", func(t *testing.T) {
			settings, masters := testbed.RedisCluster(t, "cluster-require-full-coverage no", "appendonly no")
			writer, reader := newProcess(t, settings), newProcess(t, settings)
			orgs := writer.register(crowd)
			reader.run(orgs)
			var unreachable, healthy []string
			for _, org := range everyTenth(orgs) {
				if masters[shard].Exists(t.Context(), "{"+org+"}").Err() == nil {
					unreachable = append(unreachable, org)
				} else {
					healthy = append(healthy, org)
				}
			}
			writer.addJobs(unreachable, false)

			resume := masters[shard].Hang()
			reader.watcher.Rescan()
			writer.addJobs(healthy, true)
			reader.await(reader.queue, healthy, unreachable...)
			resume()
			reader.await(reader.queue, slices.Sorted(slices.Values(slices.Concat(healthy, unreachable))))
		})
	}
}
