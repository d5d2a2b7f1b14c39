PYTHON ?= python3
# The version that CI tests. The package itself takes any torch from 2.11.
TORCH ?= torch==2.13.0

export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin
CXX_SOURCES := $(wildcard csrc/*.* csrc/*/*.* tests/csrc/*.cpp benchmarks/*.cpp)
INSTALLED := .venv/.installed

.PHONY: install demo test lint format stubs bench gpu-bundle gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml CMakeLists.txt $(CXX_SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv and compiling the kernels. The first time takes a few minutes."
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	@$(BIN)/python scripts/demo.py

test: $(INSTALLED)
	scripts/test_tools.sh
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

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
