package heartbeat

import "github.com/coppice/coppice/internal/telemetry"

// CollectMetrics adds the node's metrics to a scrape.
func (r *Reporter) CollectMetrics(scrape telemetry.Scrape) {
	node := r.describeNode().GetStatus().GetNode()
	put := func(name, help string, value uint64) { scrape.Put(name, help, float64(value), "node", node.GetId()) }
	put("pool_hits_total", "Creates that the warm pool served.", node.GetPoolHits())
	put("pool_misses_total", "Creates that the warm pool could not serve.", node.GetPoolMisses())
	put("pool_sandboxes", "Sandboxes that wait in the warm pool.", uint64(node.GetWarmSandboxes()))
	put("node_sandboxes", "Sandboxes that belong to sessions.", uint64(node.GetSandboxes()))
	put("node_memory_promised_bytes", "The memory allocated to sessions.", node.GetPromised().GetMemoryBytes())
	put("node_memory_limit_bytes", "The most memory that may be allocated to sessions, with overcommit.", node.GetLimit().GetMemoryBytes())
	if space, err := r.Host.Volume.Space(); err == nil {
		put("node_disk_size_bytes", "The size of the data volume.", space.Size)
		put("node_disk_free_bytes", "The free space on the data volume.", space.Free)
	}
	put("node_disk_reserve_bytes", "The free space below which new sandboxes are refused.", uint64(r.Host.Config.MinFreeDisk))
}
