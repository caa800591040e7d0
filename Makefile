# Each target first has deploy/setup.sh install what it needs; that does nothing the second time.
SHELL := /bin/bash
.SHELLFLAGS := -euo pipefail -c
export PATH := $(CURDIR)/.tools/go/bin:$(CURDIR)/.tools/bin:$(PATH):/usr/local/go/bin

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
ARCH ?= $(shell go env GOARCH)
DIST ?= dist
# Those that wait longest start first.
PACKAGES ?= ./deploy/test/faults ./deploy/test/chaos ./...
TEST_FLAGS ?=
JOBS ?= 5000
SEED ?= 1
FAULTS ?= 2
REUSE ?= 20
FUZZTIME ?= 10m

setup := deploy/setup.sh
# The guest runs inside any image, so it may not link libc. Compiling would spend much of its time on garbage and debug information.
static_flags := -trimpath -gcflags=all=-dwarf=false
go_build := GOGC=400 CGO_ENABLED=0 go build $(static_flags) -ldflags='-s -X main.version=$(VERSION)'
programs := ./cmd/sandpit ./cmd/sandpit-guest
test_programs := $(CURDIR)/bin/test
# The chaos test upgrades from this one, which is built from Git's history.
release := $(CURDIR)/bin/14233cb
with_programs := $(setup) test -- env TESTENV_PROGRAMS='$(test_programs)'
# The linters include go vet.
go_test := $(with_programs) GORACE=atexit_sleep_ms=0 go test -race -vet=off -count=1 -timeout 45m
# These start many sandboxes or processes, or a browser.
slow := /(deploy(/.*)?|jobs/python|runtimes/(conformance|docker|languages|microvm.*|verify)|worker(/(caches|egress|janitor|live/.*))?|gateway(/(dashboard|e2b))?)$$
longest := /(conformance|secondhost)$$
archive = sandpit-$(VERSION)-linux-$(ARCH)

.PHONY: help build run check test test-programs test-images lint chaos fuzz bench dist clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-6s %s\n", $$1, $$2 }' Makefile

build: ## Build sandpit and sandpit-guest into bin/
	@$(setup) build
	$(go_build) -o bin/ $(programs)

# The last line names the smallest set, so that a runsc which cannot be had is tried only once.
run: ## Set up, run an example job through NATS, a sandbox and Postgres, and say what to try next
	@$(setup) run
	@$(MAKE) --silent --no-print-directory build
	@$(setup) build -- deploy/examples/first-job.sh bin/sandpit

# Without the race detector, the tests use the packages that were compiled for the programs.
check: ## Run go vet and the quick tests, for use between commits (TEST_FLAGS)
	@$(setup) test
	@$(MAKE) --no-print-directory test-programs
	! git ls-files -z '*.go' | xargs -0 gofmt -l | grep .
	CGO_ENABLED=0 go vet $(static_flags) -tags=faults ./...
	$(with_programs) CGO_ENABLED=0 go test $(static_flags) -vet=off -count=1 -parallel 2 $(TEST_FLAGS) $$(go list ./... | grep -Ev '$(slow)')

# A live sandbox costs CPU time even while it waits its turn. So few tests run at once.
# The two longest go first, side by side: the second host can use only one core.
test: ## Set up, and run every test with the race detector (PACKAGES, TEST_FLAGS)
	@$(setup) test
	@$(MAKE) --no-print-directory test-images
	@packages=$$(go list $(PACKAGES)); status=0; \
	if suite=$$(grep -E '$(longest)' <<<"$$packages"); then $(go_test) -p 2 -parallel 3 $(TEST_FLAGS) $$suite || status=1; fi; \
	if rest=$$(grep -Ev '$(longest)' <<<"$$packages"); then $(go_test) -p 3 -parallel 2 $(TEST_FLAGS) $$rest || status=1; fi; \
	exit $$status

# The programs that end-to-end tests start, linked once for all packages.
test-programs:
	$(go_build) -tags=faults -o '$(test_programs)/' $(programs) github.com/nats-io/nats-server/v2

test-images: test-programs
	@$(setup) run -- '$(test_programs)/sandpit' images

# With -race the Go linters and the tests share their compiled packages.
lint: ## Run the Go, shell and Python linters
	@$(setup) lint
	GOFLAGS="$$(go env GOFLAGS) -race" golangci-lint run
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck
	git ls-files -z '*.py' | xargs -0 flake8
	git ls-files -z '*.py' ':!:*/testdata/*' ':!:*/tests/*' | xargs -0 mypy --strict

chaos: $(release)/sandpit ## Send jobs through 3 workers and a NATS cluster under faults, then check every promise (JOBS, FAULTS, REUSE, SEED)
	@$(MAKE) --no-print-directory test-programs
	@$(setup) run -- '$(release)/sandpit' images bash
	@$(setup) run -- env TESTENV_PROGRAMS='$(test_programs)' CGO_ENABLED=0 go test $(static_flags) -count=1 -timeout 0 -v -run '^TestChaos$$' ./deploy/test/chaos \
		-jobs=$(JOBS) -faults=$(FAULTS) -reuse=$(REUSE) -seed=$(SEED) -release='$(release)/sandpit'

$(release)/sandpit:
	@$(setup) build
	source=$$(mktemp -d); trap 'rm -rf "$$source"' EXIT; git archive $(notdir $(release)) | tar -x -C "$$source"; \
	cd "$$source"; CGO_ENABLED=0 go build $(static_flags) -ldflags='-s -X main.version=$(notdir $(release))' -o '$(release)/' $(programs)

# Go fuzzes one target at a time. It saves an input that fails in the package's testdata, where it is a test from then on.
fuzz: ## Run each fuzz target in turn (FUZZTIME, PACKAGES)
	@$(setup) build
	@status=0; for folder in $$(go list -f '{{.Dir}}' $(PACKAGES)); do \
		for target in $$(grep -shoP '^func \KFuzz\w+' "$$folder"/*_test.go); do \
			echo "$$target in $$folder"; go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) "$$folder" || status=1; \
		done; \
	done; exit $$status

bench: ## Measure latency, throughput and memory on this machine (BENCH_FLAGS)
	@$(setup) run gvisor
	@$(MAKE) --no-print-directory build
	@$(setup) run -- bin/sandpit bench $(BENCH_FLAGS)

dist: ## Pack both programs, the docs and the files for deploying them into dist/ (VERSION, ARCH)
	@$(setup) build
	rm -rf '$(DIST)/$(archive)'
	GOOS=linux GOARCH=$(ARCH) $(go_build) -o '$(DIST)/$(archive)/' $(programs)
	cp -R README.md docs deploy/systemd deploy/Dockerfile '$(DIST)/$(archive)/'
	cp -R --parents deploy/setup.sh runtimes/images/keys deploy/alerts/rules.yml deploy/examples store/cookbook.sql '$(DIST)/$(archive)/'
	tar -C '$(DIST)' --owner=0 --group=0 --sort=name --remove-files -czf '$(DIST)/$(archive).tar.gz' '$(archive)'

clean: ## Remove what was built
	rm -rf bin dist
