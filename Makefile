# Each target first installs what it needs, and only what is missing.
# ARGS goes to pytest or to the benchmark: make test ARGS="-k masquerade"

PYTHON ?= python3
BIN := .venv/bin
PACKAGE_INPUTS := pyproject.toml hatch_build.py $(wildcard dataplane/cni/*.[ch])
C_FILES = $(shell find bench bpf control dataplane tests -name '*.[ch]')
# These build many clusters, or need the sandbox to themselves.
LONG_TESTS := tests/cni tests/doctor tests/lab tests/node tests/services tests/test_package.py

.NOTPARALLEL:  # apt and pip each want to be alone
.PHONY: setup demo test test-long test-tools lint bench base-packages kubernetes

setup: .venv/installed

demo: setup
	@scripts/as-root $(BIN)/dpctl demo

test: test-tools
	scripts/as-root $(BIN)/python -m pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder \
		$(addprefix --ignore=,$(LONG_TESTS)) $(ARGS)

test-long: test-tools
	scripts/as-root $(BIN)/python -m pytest $(LONG_TESTS) $(ARGS)

test-tools: .venv/installed-dev .tools/wheelhouse kubernetes
	@scripts/install-packages bind9-dnsutils dnsperf git iputils-ping nftables traceroute
	@scripts/install-prometheus
	@scripts/install-test-kernel

lint: .venv/installed-dev
	@scripts/install-packages clang-format
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	clang-format --dry-run --Werror $(C_FILES)

bench: setup kubernetes
	@scripts/as-root $(BIN)/python -m bench $(ARGS)

base-packages:
	@scripts/install-packages ethtool gcc iproute2 libc6-dev linux-libc-dev mount python3-bpfcc python3-venv util-linux

kubernetes: setup
	@scripts/install-packages ca-certificates containernetworking-plugins iptables openssl
	@scripts/install-etcd
	@$(BIN)/python -m control.lab.binaries

$(BIN)/pip: | base-packages
	$(PYTHON) -m venv .venv

.venv/installed: $(PACKAGE_INPUTS) | base-packages $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

# Tests have no network, so those that install the package take its dependencies from here.
.tools/wheelhouse: pyproject.toml | .venv/installed
	@rm -rf $@ $@.partial
	$(BIN)/pip wheel --quiet --wheel-dir $@.partial hatchling .
	@rm $@.partial/dataplane_agent-*.whl
	@mv $@.partial $@
