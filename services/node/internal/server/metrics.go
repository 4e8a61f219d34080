package server

import "github.com/coppice/coppice/internal/telemetry"

// Describe gives the node's metrics.
func (s *Server) Describe(scrape telemetry.Scrape) {
	node := s.describe().GetStatus().GetNode()
	put := func(name, help string, value uint64) { scrape.Put(name, help, float64(value), "node", node.GetId()) }
	put("pool_hits_total", "Creates that the warm pool served.", node.GetPoolHits())
	put("pool_misses_total", "Creates that it did not.", node.GetPoolMisses())
	put("pool_sandboxes", "Sandboxes that wait in the warm pool.", uint64(node.GetWarmSandboxes()))
	put("node_sandboxes", "Sandboxes that belong to sessions.", uint64(node.GetSandboxes()))
	put("node_memory_promised_bytes", "The memory that they were given.", node.GetPromised().GetMemoryBytes())
	put("node_memory_limit_bytes", "The most that they may be given, with overcommit.", node.GetLimit().GetMemoryBytes())
	if space, err := s.host.Volume.Space(); err == nil {
		put("node_disk_size_bytes", "The size of the data volume.", space.Size)
		put("node_disk_free_bytes", "Its free space.", space.Free)
	}
	put("node_disk_reserve_bytes", "The free space below which new sandboxes are refused.", uint64(s.host.Config.MinFreeDisk))
}
