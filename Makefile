PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: test lint test-slow test-gpu drills drill-types drill-hosts drill-slurm drill-s3 demo bench bench-gpu

# Tests start many interpreters, which would each compile the source again where bytecode is not written.
test: lint
	$(BIN)/python -m compileall -q src drills tests/support
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# lm-eval takes too long to install for `make test`.
test-slow: $(VENV)/.dev
	$(INSTALL) --editable ".[lm-eval]"
	$(BIN)/pytest -q -m slow --timeout 1800

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -q -m gpu

drills: $(VENV)/.dev
	$(BIN)/python -m drills.kills
	$(BIN)/python -m drills.features
	TRITON_INTERPRET=1 $(BIN)/python -m drills.features --draws 30 --first-seed 1000 --triton
	$(BIN)/python -m drills.features --draws 60 --first-seed 2000 --hosted
	$(BIN)/python -m drills.rl_features

drill-types: $(VENV)/.dev
	rm -rf $(VENV)/types
	$(BIN)/python -m drills.transformers_types --folder $(VENV)/types --table docs/transformers-types.md

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed

bench-gpu: $(VENV)/.bench-gpu
	$(BIN)/python -m benchmarks.gpu

drill-hosts: $(VENV)/.dev
	command -v etcd || test -x $(VENV)/etcd/usr/bin/etcd || \
	  (cd $(VENV) && apt-get update -qq && apt-get download etcd-server && dpkg -x etcd-server_*.deb etcd)
	PATH="$$PATH:$(abspath $(VENV))/etcd/usr/bin" $(BIN)/python -m drills.hosts

drill-slurm: $(VENV)/.dev $(VENV)/slurm/.unpacked
	$(BIN)/python -m drills.slurm $(VENV)/slurm

# Give WEED=PATH to use a SeaweedFS that is already installed.
WEED ?= $(VENV)/seaweedfs/bin/weed

drill-s3: $(VENV)/.dev $(WEED)
	$(BIN)/python -m drills.s3 $(WEED)

$(VENV)/seaweedfs/bin/weed: | $(VENV)/.dev
	@command -v micromamba || { echo "Install micromamba, or name SeaweedFS's program with WEED=PATH." >&2; exit 2; }
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/seaweedfs --channel conda-forge seaweedfs=4.18

# Unpacked and not installed, since installing would start the daemons on this machine.
$(VENV)/slurm/.unpacked:
	mkdir -p $(@D)/debs/partial
	apt-get update -qq
	apt-get install -qq --yes --download-only --reinstall --no-install-recommends \
	  -o Dir::Cache::archives=$(abspath $(@D))/debs slurmctld slurmd slurm-client openssh-server openssh-client
	for package in $(@D)/debs/*.deb; do dpkg -x $$package $(@D); done
	ln -sf slurmstepd-wlm $(@D)/usr/sbin/slurmstepd
	touch $@

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

# pip would compile on one core, and the packages' own tests too. Some ship templates that are no valid Python.
$(VENV)/.dev $(VENV)/.bench $(VENV)/.bench-gpu: $(VENV)/.%: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --no-compile --editable ".[$*]"
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' $(VENV)/lib
	touch $@
