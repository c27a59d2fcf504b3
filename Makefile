# `make demo` and `make test` set up everything they need, in .venv.

PYTHON ?= python3
BIN := .venv/bin
# The version that torch's ROCm wheel brings. The tests interpret and compile the kernels with it.
TRITON := 3.7.1
NATIVE := $(wildcard common/draftwire_engine/cpu/csrc/* hip_ext/draftwire_accept/csrc/*)

.PHONY: demo test test-slow fuzz lint hip cuda stubs bench clean

demo: .venv/installed
	$(BIN)/draftwire demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

# Sweeps, installs, compatibility with the baseline commit, Envoy, and the fault run.
test-slow: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# The fuzzing that `make test` does briefly. CASES is how many inputs each test tries.
CASES ?= 20000
fuzz: .venv/installed-dev
	DRAFTWIRE_FUZZ_CASES=$(CASES) $(BIN)/pytest --numprocesses 2 --timeout 0 -m fuzz

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/buf format --diff --exit-code protos
	$(BIN)/buf breaking protos --against protos/baseline.binpb

hip: .venv/installed
	PYTHON=$(BIN)/python hip_ext/build.sh build/hip

cuda:
	$(PYTHON) -P hip_ext/draftwire_accept/build.py cuda build/cuda sm_90

stubs: .venv/installed-dev
	$(BIN)/python scripts/generate_stubs.py common
	$(BIN)/buf breaking protos --against protos/baseline.binpb
	$(BIN)/buf build protos --exclude-source-info --output protos/baseline.binpb

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info common/build common/*.egg-info
	rm -f common/draftwire_engine/cpu/*.so hip_ext/draftwire_accept/*.so

.venv/torch: scripts/install_torch.sh
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Draftwire needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv .venv
	scripts/install_torch.sh $(BIN)/python
	touch $@

.venv/installed: .venv/torch pyproject.toml setup.py constraints.txt $(NATIVE)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/torch pyproject.toml setup.py constraints.txt $(NATIVE)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip show --quiet triton-rocm 2>/dev/null || $(BIN)/pip install --quiet triton==$(TRITON)
	touch .venv/installed $@
