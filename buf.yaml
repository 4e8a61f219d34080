version: v2
modules:
  - path: proto
  # protovalidate's annotations, which `make proto` prints from the Go module.
  - path: .tools/proto
    lint:
      ignore: [.tools/proto]
lint:
  use: [STANDARD, COMMENTS]
breaking:
  use: [FILE]
