# Each target first installs what it needs, and only what is missing.
# ARGS goes to pytest or to the benchmark: make test ARGS="-k masquerade"

PYTHON ?= python3
BIN := .venv/bin
PACKAGE_INPUTS := pyproject.toml hatch_build.py $(wildcard dataplane/cni/*.[ch])
IMAGE = $(DEFAULT_IMAGE)
DEFAULT_IMAGE := $(shell sed -n 's/^image: //p' deploy/chart/values.yaml)
C_FILES = $(shell find bench bpf control dataplane tests -name '*.[ch]')
# Markers decide which target runs a test: see pyproject.toml. A failure is printed as soon as it happens.
PYTEST := scripts/as-root $(BIN)/python -m pytest --instafail
# Each worker has a sandbox, and takes the next group of tests when it is free: see tests/conftest.py.
IN_GROUPS := --dist=loadgroup --no-loadscope-reorder

.NOTPARALLEL:  # apt and pip each want to be alone
.PHONY: setup demo test test-long test-kernels test-faults test-cluster test-arm64 test-tools lint bench image manifest \
	base-packages kubernetes

setup: .venv/installed

demo: setup
	@scripts/as-root $(BIN)/dpctl demo

test: test-tools
	$(PYTEST) --numprocesses=2 $(IN_GROUPS) -m 'not (long or guest or cluster or arm64)' $(ARGS)

# Three workers keep two cores busy, since these tests wait much.
test-long: test-tools
	@scripts/install-test-nft
	$(PYTEST) --numprocesses=3 $(IN_GROUPS) -m long $(ARGS)

# An emulated machine needs a core to itself.
test-kernels: test-tools
	@scripts/install-test-kernel 6.1
	@scripts/install-test-kernel 6.12
	$(PYTEST) --numprocesses=2 $(IN_GROUPS) -m 'guest and not arm64' $(ARGS)

# By default a new seed each time. It is printed, with the command that replays it.
SEED ?= $(strip $(shell od -An -N2 -tu2 /dev/urandom))
DURATION ?= 1800
test-faults: test-tools
	$(PYTEST) tests/system/faults/test_storm.py --capture=no \
		--fault-seed=$(SEED) --fault-seconds=$(DURATION) $(ARGS)

test-cluster: .venv/installed-dev kubernetes image
	@scripts/install-packages busybox-static nftables procps
	@scripts/install-containerd
	@$(BIN)/python -m tests.harness.lab.binaries coredns kube-scheduler kubelet
	$(PYTEST) -m cluster $(ARGS)

test-arm64: .venv/installed-dev .tools/roots/arm64
	@scripts/install-test-kernel 6.1 arm64
	$(PYTEST) -m arm64 $(ARGS)

test-tools: .venv/installed-dev .tools/wheelhouse kubernetes
	@scripts/install-packages bind9-dnsutils chromium chromium-driver dnsperf git graphviz iputils-ping nftables \
		tcpdump traceroute
	@$(BIN)/python -m tests.harness.lab.binaries helm
	@scripts/install-firewalls
	@scripts/install-prometheus
	@$(BIN)/python -m compileall -q control dataplane # or, under PYTHONDONTWRITEBYTECODE, every agent would

lint: .venv/installed-dev
	@scripts/install-packages clang-format
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	clang-format --dry-run --Werror $(C_FILES)

bench: setup kubernetes
	@scripts/install-test-kernel 6.12 >&2
	@scripts/as-root $(BIN)/python -m bench $(ARGS)

# Into dist/: the image as an OCI archive, and the manifests that name it.
image: .tools/image-wheels
	@scripts/install-packages buildah ca-certificates debian-archive-keyring mmdebstrap
	@mkdir -p dist
	@scripts/as-root scripts/build-image '$(IMAGE)' dist/dataplane-agent.tar
	@for manifest in dataplane-agent.yaml uninstall.yaml; do \
		sed 's|"$(DEFAULT_IMAGE)"|"$(IMAGE)"|' deploy/$$manifest >dist/$$manifest && echo "Wrote dist/$$manifest"; done

# After a change of the chart.
manifest: setup
	@$(BIN)/python -m tests.harness.lab.binaries helm
	@PATH="$$PATH:.tools/bin" scripts/render-manifest >.tools/manifest.partial
	mv .tools/manifest.partial deploy/dataplane-agent.yaml

base-packages:
	@scripts/install-packages ethtool gcc iproute2 libc6-dev linux-libc-dev mount python3-bpfcc python3-venv util-linux

kubernetes: setup
	@scripts/install-packages ca-certificates containernetworking-plugins iptables openssl
	@scripts/install-etcd
	@$(BIN)/python -m tests.harness.lab.binaries

$(BIN)/pip: | base-packages
	@scripts/check-versions $(PYTHON)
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

.tools/roots/arm64: pyproject.toml scripts/install-arm64-root | .venv/installed
	scripts/install-arm64-root

# For the image's Python, and through this machine's pip settings.
.tools/image-wheels: pyproject.toml | .venv/installed
	@rm -rf $@ $@.partial
	$(BIN)/pip download --quiet --quiet --python-version 3.11 --only-binary :all: --dest $@.partial hatchling .
	@mv $@.partial $@
