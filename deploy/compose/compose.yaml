# Coppice as a fleet on one Docker engine. docs/compose.md is the manual.
name: coppice

x-build: &build
  context: ../..
  dockerfile: deploy/compose/Dockerfile
  # Those that are unset keep the Dockerfile's defaults.
  args: [BASE_IMAGE, GO_IMAGE, TOOLS_IMAGE, PROGRAMS_IMAGE]

x-container: &container
  # The images are built here. A registry's image of the same name must never be pulled.
  pull_policy: never
  restart: unless-stopped
  logging: {driver: local}

x-confined: &confined
  <<: *container
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  read_only: true
  tmpfs: [/tmp]

x-health: &health {interval: 5s, timeout: 15s, retries: 6, start_period: 2m}

x-control: &control
  <<: *confined
  image: &image ${COMPOSE_PROJECT_NAME}-services
  volumes: [control:/var/lib/coppice, control-run:/run/coppice]

x-prepared: &prepared {condition: service_completed_successfully}
x-healthy: &healthy {condition: service_healthy}

services:
  # Root with Docker's usual rights, to give files their owners. It exits at once.
  setup:
    <<: *container
    image: *image
    build: {<<: *build, target: coppice}
    command: [setup]
    restart: "no"
    network_mode: none
    environment:
      API_ADDRESS: ${COPPICE_API_HOST:-localhost}:${COPPICE_API_PORT:-7420}
      COPPICE__EDGE__DOMAIN: ${COPPICE_EDGE_DOMAIN:-localhost:${COPPICE_EDGE_PORT:-7423}}
    volumes:
      - control:/var/lib/coppice
      - control-run:/run/coppice
      - secrets:/secrets
      - ./config:/etc/coppice:ro
      # Mounted here only to create them, which older engines do not do for the nodes' shared mounts.
      - /run/${COMPOSE_PROJECT_NAME}-node:/mnt/node:ro
      - /run/${COMPOSE_PROJECT_NAME}-node-2:/mnt/node-2:ro

  redis:
    <<: *confined
    build: {<<: *build, target: redis}
    user: 2000000000:2000000000
    networks: [records]
    volumes: [redis:/var/lib/redis-data, secrets:/secrets:ro]
    depends_on: {setup: *prepared}
    healthcheck:
      <<: *health
      test: REDISCLI_AUTH=$$(cat /secrets/redis-password) redis-cli ping | grep -x PONG

  s3:
    <<: *confined
    build: {<<: *build, target: s3}
    user: 2000000011:2000000011
    networks: [storage]
    volumes: [s3:/var/lib/s3, secrets:/secrets:ro]
    depends_on: {setup: *prepared}
    healthcheck:
      <<: *health
      test: curl -fsS http://127.0.0.1:9000/minio/health/cluster

  vault:
    <<: *confined
    build: {<<: *build, target: vault}
    user: 2000000010:2000000010
    networks: [vault]
    volumes: [vault:/var/lib/vault, vault-keys:/var/lib/vault-keys, secrets:/secrets]
    depends_on: {setup: *prepared}
    healthcheck:
      <<: *health
      test: test -e /tmp/ready && curl -fsS -o /dev/null http://127.0.0.1:8200/v1/sys/health

  credentials:
    <<: *control
    command: [service, run, credentials]
    user: 2000000001:2000000001
    networks: [records, vault, egress]
    group_add: ["2000000032"]
    volumes: [control:/var/lib/coppice, control-run:/run/coppice, secrets:/secrets:ro]
    depends_on: {redis: *healthy, vault: *healthy}
    healthcheck: {<<: *health, test: [CMD, coppice, service, check, credentials]}

  control-snapshotter:
    <<: *control
    command: [service, run, snapshotter]
    user: &snapshotter-user 2000000002:2000000002
    group_add: &snapshotter-groups ["2000000033"]
    networks: [storage]
    depends_on: {s3: *healthy}
    healthcheck: &snapshotter-health {<<: *health, test: [CMD, coppice, service, check, snapshotter]}

  scheduler:
    <<: *control
    command: [service, run, scheduler]
    user: 2000000003:2000000003
    group_add: ["2000000032", "2000000033", "2000000034", "2000000036"]
    networks: [records, fleet, public]
    ports: ["${COPPICE_API_BIND:-127.0.0.1}:${COPPICE_API_PORT:-7420}:7420"]
    depends_on: {credentials: *healthy, control-snapshotter: *healthy}
    healthcheck: {<<: *health, test: [CMD, coppice, service, check, scheduler]}

  edge:
    <<: *control
    command: [service, run, edge]
    user: 2000000006:2000000006
    networks: [public]
    ports: ["${COPPICE_EDGE_BIND:-127.0.0.1}:${COPPICE_EDGE_PORT:-7423}:7423"]
    depends_on: {scheduler: *healthy}
    healthcheck: {<<: *health, test: [CMD, coppice, service, check, edge]}

  # Writes a join token for the nodes, and exits.
  invite:
    <<: *control
    command: [invite]
    restart: "no"
    networks: [fleet]
    environment: {OPERATOR_KEY: "${COPPICE_OPERATOR_KEY:-}"}
    volumes: [control:/var/lib/coppice:ro, secrets:/secrets]
    depends_on: {scheduler: *healthy}

  node: &node
    <<: *container
    image: *image
    command: [start-node]
    environment:
      # The path also names the sandboxes' control group, so it is unique on the host.
      COPPICE_DATA_DIR: &node-dir /var/lib/coppice/${COMPOSE_PROJECT_NAME}-node
      NODE_ID: node
      VOLUME_SIZE: &volume-size ${COPPICE_VOLUME_SIZE:-}
    # Sandboxes live among the host's processes, control groups and mounts, and so outlive the container.
    pid: host
    cgroup: host
    volumes:
      - node:/var/lib/coppice
      - /run/${COMPOSE_PROJECT_NAME}-node:/run/coppice:rshared
      - &cgroups /sys/fs/cgroup:/sys/fs/cgroup
      - &cache cache:/var/cache/coppice
      - &secrets secrets:/secrets:ro
      - &config ./config:/etc/coppice:ro
    cap_drop: [ALL]
    cap_add:
      - SYS_ADMIN # Mounts, namespaces, btrfs and loop devices.
      - NET_ADMIN # A sandbox's network link.
      - NET_RAW # Raw sockets on that link.
      - NET_BIND_SERVICE # DNS on port 53.
      - MKNOD # The files of loop devices.
      - SYS_CHROOT # A sandbox's root.
      - SYS_PTRACE # A sandbox's namespaces and memory.
      - KILL # Stopping a sandbox.
      - SETUID # The users and capabilities of a sandbox's processes.
      - SETGID
      - SETPCAP
      - CHOWN # Files of guests and of the other services.
      - DAC_OVERRIDE
      - FOWNER
      - FSETID
      - SETFCAP
    devices: [/dev/loop-control]
    # Loop devices come and go.
    device_cgroup_rules: ["b 7:* rwm"]
    # Docker's profiles forbid mounts, pivot_root and a network namespace's settings.
    security_opt: [apparmor=unconfined, seccomp=unconfined, systempaths=unconfined, label=disable]
    # The first node builds the base template from Debian's packages.
    networks: [fleet, egress]
    depends_on: {invite: *prepared}
    healthcheck: {<<: *health, start_period: 15m, test: [CMD, coppice, service, check, node]}

  gateway: &gateway
    <<: *confined
    image: *image
    command: [beside-node, gateway]
    user: 2000000005:2000000005
    group_add: ["2000000033"]
    environment: &beside-node {COPPICE_DATA_DIR: *node-dir}
    volumes: &node-volumes [node:/var/lib/coppice, "/run/${COMPOSE_PROJECT_NAME}-node:/run/coppice:rslave"]
    networks: [fleet, egress]
    depends_on: [node]
    healthcheck: {<<: *health, start_period: 15m, test: [CMD, coppice, service, check, gateway]}

  snapshotter: &snapshotter
    <<: *confined
    image: *image
    command: [beside-node, snapshotter]
    user: *snapshotter-user
    group_add: *snapshotter-groups
    environment: *beside-node
    volumes: *node-volumes
    networks: [fleet, storage]
    depends_on: [node]
    healthcheck: {<<: *snapshotter-health, start_period: 15m}

  node-2:
    <<: *node
    profiles: &second [second-node]
    environment:
      COPPICE_DATA_DIR: &node-2-dir /var/lib/coppice/${COMPOSE_PROJECT_NAME}-node-2
      NODE_ID: node-2
      VOLUME_SIZE: *volume-size
    volumes: [node-2:/var/lib/coppice, "/run/${COMPOSE_PROJECT_NAME}-node-2:/run/coppice:rshared", *cgroups, *cache, *secrets, *config]
    # It fetches the template that the first one has built.
    depends_on: {invite: *prepared, node: *healthy}

  gateway-2:
    <<: *gateway
    profiles: *second
    environment: &beside-node-2 {COPPICE_DATA_DIR: *node-2-dir}
    volumes: &node-2-volumes [node-2:/var/lib/coppice, "/run/${COMPOSE_PROJECT_NAME}-node-2:/run/coppice:rslave"]
    depends_on: [node-2]

  snapshotter-2:
    <<: *snapshotter
    profiles: *second
    environment: *beside-node-2
    volumes: *node-2-volumes
    depends_on: [node-2]

networks:
  records: {internal: true}
  vault: {internal: true}
  storage: {internal: true}
  fleet: {internal: true}
  public:
  egress:

volumes:
  control:
  control-run:
  secrets:
  redis:
  s3:
  vault:
  vault-keys:
  cache:
  node:
  node-2:
