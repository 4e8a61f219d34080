version: v2
inputs:
  - directory: proto
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: github.com/coppice/coppice/proto
  disable:
    - path: buf/validate
plugins:
  - local: .tools/protoc-gen-go
    out: proto
    opt: paths=source_relative
  - local: .tools/protoc-gen-go-grpc
    out: proto
    opt: paths=source_relative
