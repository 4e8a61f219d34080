# What a Nomad client needs for Coppice, beside its own configuration.

client {
  # A drain waits for as long as the host's sessions take to move.
  max_kill_timeout = "30m"

  # Leave out what a host is not for.
  meta {
    coppice_control = "true"
    coppice_node    = "true"
  }
}

# The tasks mount, and then give up root themselves. Sandboxes must outlive them,
# which the other drivers' namespaces would prevent.
plugin "raw_exec" {
  config {
    enabled = true
  }
}
