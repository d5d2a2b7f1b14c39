PYTHON ?= python3
# The version that CI tests. The package itself takes any torch from 2.11.
TORCH ?= torch==2.13.0

export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
CXX_SOURCES := $(wildcard csrc/*.* csrc/*/*.* tests/csrc/*.cpp benchmarks/*.cpp)
INSTALLED := .venv/.installed
CLIENTS := .venv/clients/.installed

.PHONY: install demo test lint format stubs bench gpu-bundle gpu-check

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml CMakeLists.txt $(CXX_SOURCES) | $(BIN)/pip
	@echo "Installing into .venv and compiling the kernels. The first time takes a few minutes."
	scripts/with_ccache.sh $(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	@$(BIN)/python scripts/demo.py

.PHONY: test-setup test-quick test-models
# There is a worker for each core, and one more because many tests wait. So torch and NumPy get one thread.
# A worker takes whole files, in the order that tests/support/selection.py gives them.
PYTEST_WORKERS := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=$$(($$(nproc) + 1)) --maxprocesses=4 --dist=loadfile --no-loadscope-reorder
# The tests start hundreds of processes. Each module is compiled once, and only if one of them imports it.
test test-setup test-quick test-models: export PIP_COMPILE := 0
test test-setup test-quick test-models: export PYTHONDONTWRITEBYTECODE :=

# ccache comes first, so that the image's test can reuse the install's C++. The rest downloads meanwhile.
test-setup: | $(BIN)/pip
	scripts/test_tools.sh ccache
	scripts/test_tools.sh & $(MAKE) --no-print-directory install; status=$$?; wait $$! && exit $$status

test: test-setup
	$(PYTEST_WORKERS) $(ARGS)

# With no hub and no cache of it, a quick test that needs a download fails on every machine.
test-quick: $(INSTALLED)
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=.venv/no-models $(PYTEST_WORKERS) -m 'not slow' $(ARGS)

$(CLIENTS): scripts/test_clients.sh $(addprefix tests/real_models/clients/,requirements.txt package.json) | $(BIN)/pip
	scripts/test_clients.sh
	touch $@

# In one process, because each model takes gigabytes and every core.
test-models: $(INSTALLED) $(CLIENTS)
	$(BIN)/pytest tests/real_models $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy scripts
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	scripts/stubs.sh --check

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

stubs: $(INSTALLED)
	scripts/stubs.sh

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

gpu-bundle:
	$(PYTHON) scripts/gpu_bundle.py $(ARGS)

# It needs no network. It uses .venv, or else installs the bundle, or else uses PYTHON's own packages.
gpu-check:
ifneq ($(wildcard $(BIN)/python),)
	$(BIN)/python -m benchmarks.gpu $(ARGS)
else ifneq ($(wildcard build/gpu-bundle),)
	$(PYTHON) scripts/gpu_offline.py $(ARGS)
else
	$(PYTHON) -m benchmarks.gpu $(ARGS)
endif
