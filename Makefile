SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DELETE_ON_ERROR:

PREFIX ?= /usr/local
VERSION ?= dev
FUZZTIME ?= 30s
# The architecture that build, firecracker and dist-host are for. Another than the host's goes to bin/ARCH.
host := $(patsubst x86_64,amd64,$(patsubst aarch64,arm64,$(shell uname -m)))
ARCH := $(host)
cross := $(filter-out $(host),$(ARCH))
bin := bin$(cross:%=/%)
machine := $(patsubst amd64,x86_64,$(patsubst arm64,aarch64,$(ARCH)))
for-target := $(if $(cross),GOARCH=$(ARCH) CC=$(machine)-linux-gnu-gcc)
# The programs that test-firecracker runs. `make firecracker` provides them.
export FIRECRACKER ?= $(wildcard bin/firecracker)
export JAILER ?= $(wildcard bin/jailer)

# scripts/find-go provides .tools/go, also where sudo has reset PATH.
export PATH := $(CURDIR)/.tools/go/bin:$(PATH):/usr/sbin:/sbin
export GOTOOLCHAIN := auto
# Git refuses to describe a user's clone to root. Stack traces and profiles need no DWARF,
# which is slow to compile and link.
export GOFLAGS := $(GOFLAGS) -buildvcs=false -gcflags=all=-dwarf=false

# services/NAME becomes coppice-NAME, and plugins/KIND/NAME coppice-KIND-NAME.
mains := $(patsubst %/main.go,%,$(wildcard cmd/*/main.go guest/main.go services/*/main.go plugins/*/*/main.go))
program = $(bin)/$(if $(filter cmd/%,$1),$(notdir $1),coppice-$(subst /,-,$(patsubst services/%,%,$(1:plugins/%=%))))
programs := $(foreach main,$(mains),$(call program,$(main)))
shipped = $(programs) $(addprefix $(bin)/,runsc gvisor-bin) $(wildcard $(addprefix $(bin)/,firecracker jailer guest-kernel))
# Its name is the one that package baseimage looks for.
base := .tools/bases/$(ARCH)/base-$(shell sha256sum <internal/baseimage/recipe.sh | cut -c-12).ext4
unit := lib/systemd/system/coppice.service
# The systems that get only the command line, as GOOS-GOARCH.
clients := darwin-amd64 darwin-arm64 windows-amd64 windows-arm64

# Only the node needs cgo. Building, linting and testing with the same settings lets
# Go compile each dependency once.
node-tags := netgo,osusergo
node-tests = $$(go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' ./services/node/...)
pure-packages = $$(go list -f '{{.Dir}}' ./... | grep -v '/services/node\b' | sed "s|^$$PWD|.|")
long-files = $(shell grep -rlx --include='*_test.go' --exclude-dir=.tools '//go:build long' .)
# The fault campaign runs alone, since it starves the guests of any test beside it.
chaos := AFleet/Chaos
# These end-to-end tests take long, and share files with quick ones. test-long runs them.
slow-tests := AnyPartCanBeKilledDuringAnyStep/(fork|suspend|restore)|AGibibyteReachesASlowReader|BadInputAFullDataDisk
slow-tests := $(slow-tests)|AsTheVolumeFills|AGuestThatWouldFillTheVolume|ProcessesThatTakeEveryDescriptor
slow-tests := $(slow-tests)|AnOwnKeyInVault|ConsoleInChromium|TestExamples$$

protoc-gen-go := google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
protoc-gen-go-grpc := google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2
generators := protoc-gen-go protoc-gen-go-grpc
minio := minio-server=2025.01.20.14.49.07:minio
python-clients := e2b==2.68.0 e2b-code-interpreter==2.11.15 mcp==2.4.1 grpcio-tools==1.86.0
frameworks := e2b==2.68.0 pydantic-ai-slim==2.85.0 pydantic-ai-harness==1.1.0 inspect-ai==0.3.299 inspect-sandboxes==0.6.1 \
	'harbor[e2b]==0.26.0' pytest==9.2.0
validate-proto := .tools/proto/buf/validate/validate.proto
proto-baseline := proto/released.binpb.gz
stored-baseline := proto/stored.binpb.gz
# The packages and messages that are stored. buf adds the messages that they contain.
stored-types := coppice.record.v1 coppice.stored.v1 coppice.backup.v1 coppice.node.v1.SnapshotInfo \
	$(addprefix coppice.credentials.v1.,SecretRecord SecretValue SecretReceipt AuthorityRecord AuthorityValue DataKeyRecord \
	EncryptionRecord KeyCredentials AuditKeyRecord AuditKeyValue ChoiceValue OutboxRecord)
# buf matches messages by name, so one that is renamed or removed must fail the check, not escape it.
stored-rules := {"version": "v2", "breaking": {"use": ["WIRE", "PACKAGE_MESSAGE_NO_DELETE", "PACKAGE_ENUM_NO_DELETE"]}}
# The commit that test-upgrade upgrades from.
last-release := 64ae76a
console := services/edge/internal/console
npm := .tools/npm/console/node_modules
# The other Python files are fixtures of tests.
python-source := $(wildcard bench/*.py bench/*/*.py e2e/tour/*.py examples/*/*.py internal/baseimage/interpreter/*.py)

# Under sudo, new files are given to the clone's owner, who can then rebuild and remove them.
restore-owner = if ((EUID == 0)); then chown -hR --reference=. $1; fi

.PHONY: build packages proto proto-baseline stored-baseline proto-breaking lint test test-long test-frameworks test-cgroup2 test-arm64 test-deploy test-upgrade fuzz campaign chaos demo bench install uninstall clean
.PHONY: base-image dist dist-host $(clients:%=dist-%)
.PHONY: firecracker test-firecracker guest-kernel machine-deps console-deps xterm
.PHONY: toolchain run-deps lint-deps test-deps bench-deps proto-deps $(programs) $(generators)

build: $(programs) $(bin)/runsc
	@chmod -R a+rX bin
	@$(call restore-owner,bin)

# What the programs share is compiled first, so that jobs side by side do not each do it.
packages: toolchain
	CGO_ENABLED=0 $(for-target) go build $(addprefix ./,$(filter-out services/node,$(mains)))

# Go knows what is out of date, so these always run.
$(foreach main,$(mains),$(eval $(call program,$(main)): main := $(main)))
$(programs): export CGO_ENABLED := 0
$(programs): packages
	$(for-target) go build $(flags) -o $@ ./$(main)

$(bin)/coppice: flags = -ldflags '-X main.version=$(VERSION)'

# The btrfs library needs cgo. Linked statically, the node runs on any libc.
$(bin)/coppice-node: export CGO_ENABLED := 1
$(bin)/coppice-node: flags := -tags $(node-tags) -ldflags '-extldflags -static'

$(bin)/runsc: scripts/build-gvisor scripts/gvisor-filters.go | toolchain
	$(for-target) scripts/build-gvisor $(bin)
	@touch $@

proto: proto-deps
	.tools/buf format -w proto
	.tools/buf generate

# At a release. From then on, lint refuses what would break the contracts as they are now.
proto-baseline: stored-baseline
	.tools/buf build proto --exclude-source-info --output $(proto-baseline)
	@$(call restore-owner,$(proto-baseline))

stored-baseline: proto-deps
	.tools/buf build proto $(addprefix --type ,$(stored-types)) --exclude-source-info --output $(stored-baseline)
	@$(call restore-owner,$(stored-baseline))

proto-breaking: proto-deps
	.tools/buf breaking proto --against $(proto-baseline)
	.tools/buf build proto --output - | .tools/buf breaking - --against $(stored-baseline) --config '$(stored-rules)'

lint: proto-breaking lint-deps packages
	CGO_ENABLED=0 .tools/golangci-lint run --build-tags firecracker,long,deploy,upgrade,frameworks $(pure-packages)
	CGO_ENABLED=1 .tools/golangci-lint run --build-tags $(node-tags) ./services/node/...
	cd examples/storage-plugin && CGO_ENABLED=0 ../../.tools/golangci-lint run
	.tools/buf lint
	.tools/buf format --diff --exit-code proto
	scripts/check-generated
	grep -rIlZE '^#!.*\b(ba)?sh$$' --exclude-dir={.git,.tools,bin,dist} --exclude='*.md' --exclude='*.go' . | xargs -0 shellcheck
	.tools/python/lint/bin/ruff check --no-cache .
	.tools/python/lint/bin/mypy --strict --explicit-package-bases --ignore-missing-imports --cache-dir .tools/mypy $(python-source)
	.tools/node $(npm)/eslint/bin/eslint.js --max-warnings 0 $(console)/web e2e/teams/testdata/console
	.tools/node $(npm)/typescript/bin/tsc -p $(console)
	scripts/vendor-xterm .tools/xterm && diff -r .tools/xterm $(console)/web/third_party/xterm
	@$(call restore-owner,.tools)

# Setting up is half waiting for downloads, so its parts go side by side. Tests run the
# programs in bin/, which Go's test cache knows nothing of, and the linter has vetted them.
# The node's tests always use the race detector, and are not optimised because that compiles
# faster. RACE=1 turns the detector on for all but the end-to-end tests.
test: toolchain
	GOGC=400 $(MAKE) --no-print-directory --jobs 4 --output-sync test-deps machine-deps build lint
ifdef RACE
	CGO_ENABLED=1 go test -count=1 -vet=off -race -p 3 -tags $(node-tags) $$(go list ./... | grep -v /e2e)
	CGO_ENABLED=0 go test -count=1 -vet=off -p 3 -timeout 30m -skip '$(chaos)|$(slow-tests)' ./e2e/...
else
	CGO_ENABLED=1 GORACE=atexit_sleep_ms=0 go test -count=1 -vet=off -race -gcflags='all=-N -l -dwarf=false' -tags $(node-tags) $(node-tests)
	CGO_ENABLED=0 go test -count=1 -vet=off -p 3 -timeout 30m -skip '$(chaos)|$(slow-tests)' $(pure-packages)
endif
	CGO_ENABLED=0 go test -count=1 -vet=off -timeout 30m -run $(chaos) ./e2e/fleet -chaos.time 30s
	CGO_ENABLED=0 go test -C examples/storage-plugin -count=1 -vet=off
ifeq ($(FIRECRACKER)$(JAILER),)
	@printf '\n%s\n' '*** THE FIRECRACKER SUITE DID NOT RUN: FIRECRACKER and JAILER are not set.' \
		'*** Run `make firecracker` to download them, then `make test-firecracker`.'
else
	scripts/test-firecracker
	@$(call restore-owner,.tools)
endif

# The slow-tests, and those in files with the tag long.
test-long: test-deps build
	@[[ -e .tools/prometheus ]] || scripts/unpack-debian prometheus .tools/prometheus
	@$(call restore-owner,.tools)
	CGO_ENABLED=0 go test -count=1 -vet=off -p 1 -timeout 1h -run '$(slow-tests)' ./e2e/...
	CGO_ENABLED=0 go test -count=1 -vet=off -p 1 -timeout 1h -tags long $(sort $(dir $(long-files))) \
		-run "^($$(grep -ohP '^func \K(Test|Fuzz)\w+' $(long-files) | paste -sd '|'))$$"

# docs/frameworks.md says what this runs. RUN=PydanticAI, Inspect, Harbor, Runtimes or AJDK picks one.
test-frameworks: test-deps build
	@scripts/install-conda python=3.12.15:python3.12 openjdk=25.0.2:java ruby=4.0.6
	@PYTHON=.tools/python3.12 scripts/install-python frameworks $(frameworks)
	@[[ -e .tools/docker/debian.tar ]] || scripts/unpack-debian docker .tools/docker
	@$(call restore-owner,.tools)
	CGO_ENABLED=0 go test -count=1 -vet=off -v -timeout 1h -parallel 1 -tags frameworks ./e2e/agents -run 'TestFramework$(RUN)'

# Runs what deploy/ describes. RUN=Compose, Nomad, Systemd or PowerCut picks one.
test-deploy: test-deps build
	@scripts/install-packages systemd
	@scripts/install-packages docker
	@[[ -e .tools/docker ]] || scripts/unpack-debian docker .tools/docker
	@[[ -e .tools/prometheus ]] || scripts/unpack-debian prometheus .tools/prometheus
	@$(call restore-owner,.tools)
	CGO_ENABLED=0 go test -count=1 -v -timeout 1h -tags deploy ./e2e/deploy -run '$(RUN)'

# docs/upgrades.md says what this checks. RUN=Restart, DownAndUp, Backup, Recover or Rolling picks one.
test-upgrade: run-deps build
	scripts/build-release $(last-release) .tools/releases/$(last-release)
	@$(call restore-owner,.tools/releases)
	COPPICE_TEST_OLD_BIN=$(CURDIR)/.tools/releases/$(last-release) \
		CGO_ENABLED=0 go test -count=1 -vet=off -v -timeout 1h -tags upgrade ./e2e/upgrade -run '$(RUN)'

test-firecracker: $(if $(and $(FIRECRACKER),$(JAILER)),run-deps machine-deps guest-kernel build)
	scripts/test-firecracker
	@$(call restore-owner,.tools)

test-cgroup2: run-deps build
	@scripts/install-packages systemd
	@scripts/install-packages firecracker
	scripts/test-cgroup2
	@$(call restore-owner,.tools)

# docs/hosts.md says what this runs.
test-arm64: run-deps
	$(MAKE) --no-print-directory ARCH=arm64 build base-image
	scripts/test-arm64 .tools/bases/arm64/$(notdir $(base))
	@$(call restore-owner,.tools)

firecracker: guest-kernel
	scripts/download-firecracker $(bin) $(machine)
	@$(call restore-owner,bin)

# Remove bin/guest-kernel to get Debian's latest.
guest-kernel: toolchain
	@scripts/install-packages firecracker
	@[[ -e $(bin)/guest-kernel ]] || scripts/unpack-debian guest-kernel $(bin)/guest-kernel $(ARCH)
	@$(call restore-owner,bin)

# Fuzzes each Fuzz function for FUZZTIME, or those whose FILE:NAME matches RUN. Go keeps an
# input that fails in the package's testdata/, where it is a test from then on.
fuzz: run-deps
	grep -roP --include='*_test.go' --exclude-dir=.tools '^func \KFuzz\w+' . | grep -E -e '$(RUN)' | sort | \
	while IFS=: read -r file name; do \
		echo "$$file: $$name"; \
		CGO_ENABLED=0 go test -vet=off -tags long "$${file%/*}" -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZTIME); \
	done

# The model test, and a fault at each step of a fleet's, at length.
campaign: test-deps build
	CGO_ENABLED=0 go test -count=1 -timeout 2h ./e2e -run RandomHistories -model.seeds 40 -model.steps 150
	CGO_ENABLED=0 go test -count=1 -timeout 2h -tags long ./e2e/fleet -run AFaultAtEachStep -exhaustive

# docs/reliability.md says what this does. The history and the logs go to chaos/.
chaos: test-deps build
	CGO_ENABLED=0 go test -count=1 -v -timeout 2h ./e2e/fleet -run $(chaos) -pool 1 \
		-chaos.time $(or $(TIME),20m) -chaos.seed $(or $(SEED),$$RANDOM) -chaos.logs $(CURDIR)/chaos
	@$(call restore-owner,chaos)

demo: run-deps build
	go run ./e2e/demo

bench: run-deps bench-deps build
	go run ./bench
	.tools/python/plot/bin/python bench/plot.py bench.json bench.png

install: $(if $(DESTDIR),,run-deps) build
	install -d "$(DESTDIR)$(PREFIX)/lib/coppice" "$(DESTDIR)$(PREFIX)/bin"
	rm -rf "$(DESTDIR)$(PREFIX)/lib/coppice/gvisor-bin"
	cp -R --remove-destination $(shipped) "$(DESTDIR)$(PREFIX)/lib/coppice/"
	chmod -R a+rX "$(DESTDIR)$(PREFIX)/lib/coppice"
	ln -sfn ../lib/coppice/coppice "$(DESTDIR)$(PREFIX)/bin/coppice"
	sed 's|/usr/local|$(PREFIX)|g' deploy/systemd/coppice.service | install -D -m 644 /dev/stdin "$(DESTDIR)$(PREFIX)/$(unit)"

uninstall:
	rm -rf "$(DESTDIR)$(PREFIX)/lib/coppice" "$(DESTDIR)$(PREFIX)/bin/coppice" "$(DESTDIR)$(PREFIX)/$(unit)"

dist: dist-host $(clients:%=dist-%)

base-image: $(base)

$(base):
	@scripts/install-packages run
	scripts/with-foreign $(machine) scripts/build-base $@ $(ARCH)
	@$(call restore-owner,.tools)

# With the base template in it, the tarball needs none of Debian's tools.
dist-host: build $(base)
	@mkdir -p dist
	tar -czf "dist/coppice-linux-$(ARCH).tar.gz" --owner=0 --group=0 --sparse \
		--transform 's,^\($(bin)/\|$(dir $(base))\|deploy/systemd/\)\?,coppice/,' $(shipped) $(base) deploy/systemd/coppice.service LICENSE
	@$(call restore-owner,dist)

$(clients:%=dist-%): dist-%: toolchain
	@rm -rf dist/$* && mkdir -p dist/$*/coppice
	CGO_ENABLED=0 GOOS=$(word 1,$(subst -, ,$*)) GOARCH=$(word 2,$(subst -, ,$*)) \
		go build -ldflags '-X main.version=$(VERSION)' -o dist/$*/coppice/ ./cmd/coppice
	cp LICENSE dist/$*/coppice/
	tar -czf dist/coppice-$*.tar.gz --owner=0 --group=0 --mode=a+rX -C dist/$* coppice
	@rm -r dist/$*
	@$(call restore-owner,dist)

clean:
	rm -rf bin dist .tools chaos bench.json bench.png

toolchain:
	@scripts/install-packages build
	@$(if $(cross),scripts/install-packages cross $(ARCH) $(machine))
	@scripts/find-go .tools/go
	@$(call restore-owner,.tools)

run-deps: toolchain
	@scripts/install-packages run

proto-deps: $(generators) $(validate-proto)
	@scripts/install-conda buf=1.66.0

# After a change of xterm's version here, run `make xterm`.
console-deps:
	@scripts/install-node console @xterm/xterm@6.0.0 @xterm/addon-fit@0.11.0 eslint@10.17.0 @eslint/js@10.0.1 typescript@7.1.2 playwright-core@1.66.1

xterm: console-deps
	scripts/vendor-xterm $(console)/web/third_party/xterm

lint-deps: toolchain console-deps
	@scripts/install-packages lint
	@scripts/install-conda golangci-lint=2.12.2
	@scripts/install-python lint ruff==0.17.5 mypy==2.4.1

# The last mitmproxy that runs on Debian 12's Python.
bench-deps: run-deps
	@scripts/install-conda $(minio) restic=0.18.1
	@scripts/install-python mitmproxy mitmproxy==11.0.2
	@scripts/install-python clients $(python-clients)
	@scripts/install-python plot matplotlib==3.10.8
	@[[ -e .tools/docker/debian.tar ]] || scripts/unpack-debian docker .tools/docker
	@$(call restore-owner,.tools)

machine-deps: guest-kernel
	@scripts/install-packages qemu

test-deps: run-deps console-deps
	@scripts/install-packages test
	@scripts/install-conda vault=2.0.1 $(minio) grpcurl=1.9.3 nomad=1.11.3 docker-compose=2.40.1
	@[[ -e .tools/test-images ]] || scripts/unpack-debian test-images .tools/test-images
	@scripts/install-node clients e2b@2.62.1 @e2b/code-interpreter@2.9.1 @e2b/cli@2.19.0
	@scripts/install-python clients $(python-clients)
	@scripts/install-python moto moto==5.2.5 boto3==1.45.8 flask==3.1.3 flask-cors==6.0.5
	@$(call restore-owner,.tools)

# A tool is installed unless it is there at the pinned version.
$(generators): toolchain
	@go version -m .tools/$@ 2>/dev/null | grep -E '^\smod\s\S+\s$(lastword $(subst @, ,$($@)))\s' >/dev/null || \
		{ echo "go install $($@)"; GOBIN="$$PWD/.tools" CGO_ENABLED=0 go install $($@); }

$(validate-proto): go.mod scripts/validateproto/main.go | toolchain
	@mkdir -p $(@D)
	go run ./scripts/validateproto >$@
