# Serves each service's metrics on the network `metrics`, for a Prometheus to join.
services:
  credentials: &scraped
    environment: {COPPICE__METRICS__LISTEN: ":7424"}
    networks: [metrics]
  control-snapshotter: *scraped
  scheduler: *scraped
  edge: *scraped
  node: *scraped
  gateway: *scraped
  snapshotter: *scraped
  node-2: *scraped
  gateway-2: *scraped
  snapshotter-2: *scraped

networks:
  metrics: {internal: true}
