# Settings for all services: see docs/configuration.md. This folder is /etc/coppice to
# what reads them, so certificates can lie beside this file. The addresses of the
# services, Redis, the storage and the vault are set by the stack.
scheduler:
  # No session can be larger than a node.
  default_size: {cpus: 2, memory: 512MiB, disk: 10GiB}
node:
  pool_size: 4
