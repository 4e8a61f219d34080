version: v2
modules:
  - path: proto
  # protovalidate's annotations, which `make proto` prints from the Go module.
  - path: .tools/proto
    lint:
      ignore: [.tools/proto]
lint:
  use: [STANDARD, COMMENTS]
# What users, plugins and suspended guests rely on may only grow. The Makefile checks
# stored messages separately, by wire format.
breaking:
  use: [FILE]
  ignore:
    - proto/coppice/backup
    - proto/coppice/credentials
    - proto/coppice/gateway
    - proto/coppice/node
    - proto/coppice/record
    - proto/coppice/snapshotter
    - proto/coppice/stored
