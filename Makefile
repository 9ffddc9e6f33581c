# Each target sets up .venv first. It sees the system's packages, so a torch that is already installed is used.
PYTHON ?= python3
PROBLEM ?= problems/conv_transpose3d
BIN := .venv/bin
HAS_GPU := nvidia-smi -L >/dev/null 2>&1

.PHONY: run test lint

run: .venv/ready
	$(BIN)/python -m harness.eval $(PROBLEM) $(ARGS)

# The workers take every core, so an idle thread of one must not spin.
test: .venv/ready
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/ready
	$(BIN)/python -m pip install -q -e '.[lint]'
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	find harness solutions problems -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp' \
	  | PATH="$(CURDIR)/$(BIN):$$PATH" xargs clang-format --dry-run --Werror

.venv/ready: pyproject.toml
	$(PYTHON) -m venv --system-site-packages .venv
	$(BIN)/python -c 'import torch' 2>/dev/null || $(HAS_GPU) || $(BIN)/python -m pip install -q torch==2.13.0
	$(BIN)/python -m pip install -q -e '.[test]'
	! $(HAS_GPU) || $(BIN)/python -c 'from harness.build.toolchain import find_toolkit; find_toolkit()' 2>/dev/null \
	  || $(BIN)/python -m pip install -q -e '.[nvcc]'
	touch $@
