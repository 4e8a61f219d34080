# Gives the nodes what Firecracker needs. On a host without these devices they would not start.
services:
  node: &node
    devices: [/dev/kvm, /dev/net/tun]
    # What `make firecracker` puts in bin/.
    volumes:
      - {type: bind, read_only: true, source: ../../bin/firecracker, target: /usr/local/lib/coppice/firecracker}
      - {type: bind, read_only: true, source: ../../bin/jailer, target: /usr/local/lib/coppice/jailer}
      - {type: bind, read_only: true, source: ../../bin/guest-kernel, target: /usr/local/lib/coppice/guest-kernel}
  node-2: *node
