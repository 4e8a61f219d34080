version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - forbidigo
    - gocritic
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    forbidigo:
      forbid:
        - pattern: \.(ZRangeArgs\w*|ZRangeStore|ZAddGT|ZAddLT|ZMScore|SMIsMember|GetDel|GetEx|LMove|XAutoClaim|XTrimMinID\w*|Expire(NX|XX|GT|LT))$
          msg: Coppice runs on Redis 6.0, which lacks this
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      rules:
        # A service keeps its packages under its own internal/, so the compiler
        # parts the services; this holds for what is not there.
        outside-services:
          files: ["$all", "!**/services/**"]
          deny:
            - pkg: github.com/coppice/coppice/services
              desc: services are reached by gRPC
        scheduler:
          files: ["**/services/scheduler/**"]
          list-mode: lax
          allow: [github.com/coppice/coppice/services/scheduler]
          deny: &other-services
            - pkg: github.com/coppice/coppice/services
              desc: services never import one another
        node:
          files: ["**/services/node/**"]
          list-mode: lax
          allow: [github.com/coppice/coppice/services/node]
          deny: *other-services
        snapshotter:
          files: ["**/services/snapshotter/**"]
          list-mode: lax
          allow: [github.com/coppice/coppice/services/snapshotter]
          deny: *other-services
        credentials:
          files: ["**/services/credentials/**"]
          list-mode: lax
          allow: [github.com/coppice/coppice/services/credentials]
          deny: *other-services
        gateway:
          files: ["**/services/gateway/**"]
          list-mode: lax
          allow: [github.com/coppice/coppice/services/gateway]
          deny: *other-services
        edge:
          files: ["**/services/edge/**"]
          list-mode: lax
          allow: [github.com/coppice/coppice/services/edge]
          deny: *other-services
        isolation-plugins:
          files: ["**/plugins/isolation/*/**", "!**/isolationtest/**", "!$test"]
          list-mode: lax
          allow: [github.com/coppice/coppice/plugins/isolation, github.com/coppice/coppice/proto]
          deny: &rest-of-coppice
            - pkg: github.com/coppice/coppice
              desc: a plugin imports only its contract and proto/, as an outsider's would
        storage-plugins:
          files: ["**/plugins/storage/*/**", "!**/storagetest/**", "!$test"]
          list-mode: lax
          allow: [github.com/coppice/coppice/plugins/storage, github.com/coppice/coppice/proto]
          deny: *rest-of-coppice
        vault-plugins:
          files: ["**/plugins/vault/*/**", "!**/vaulttest/**", "!$test"]
          list-mode: lax
          allow: [github.com/coppice/coppice/plugins/vault, github.com/coppice/coppice/proto]
          deny: *rest-of-coppice
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/coppice/coppice]

run:
  allow-parallel-runners: true
