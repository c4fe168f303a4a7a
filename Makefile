# `make demo` and `make test` set up .venv on first use. `make gpu-check` installs nothing.
PYTHON ?= python3
BIN := .venv/bin
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: demo test test-all lint bench test-models test-releases test-install fuzz sweep gpu-check gpu-tests gpu-bench gpu-gpt2 tree

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@

demo: .venv/ready
	$(BIN)/python -m bench.demo

TEST := -m pytest -q -n $(JOBS)

test: .venv/ready
	$(BIN)/python $(TEST) --quick

test-all: .venv/ready
	$(BIN)/python $(TEST)

lint: .venv/ready tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/tree && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p loopfuse

bench: .venv/ready
	$(BIN)/python -m bench

sweep: .venv/ready
	$(BIN)/python -m tests.sweep

SEED ?= 1
FUZZ := $(BIN)/python $(TEST) --shrink --first-seed $(SEED) tests/test_generated_programs.py

fuzz: .venv/ready
	$(FUZZ)::test_generated_programs --targets cpp --programs 20000
	$(FUZZ)::test_generated_programs --targets triton --programs 2000
	$(FUZZ)::test_exported_programs --programs 3000

# pyenv finds a Python other than .python-version's only through PYENV_VERSION.
test-releases:
	PYENV_VERSION=3.12 python3.12 -m venv build/oldest
	build/oldest/bin/pip install --quiet --editable '.[test]' 'torch==2.11.*' 'triton==3.6.*'
	build/oldest/bin/python $(TEST) --quick
	PYENV_VERSION=3.15 python3.15 -m venv build/newest
	build/newest/bin/pip install --quiet --upgrade --editable '.[test]' torch
	build/newest/bin/python $(TEST) --quick

test-install:
	sh tests/install.sh

test-models: .venv/ready
	$(BIN)/pip install --quiet --editable '.[models]'
	$(BIN)/python -m pytest -q -m models

tree:
	$(PYTHON) tools/link_tree.py build/tree

# These use the torch, triton, pytest, pytest-xdist and transformers that $(PYTHON) already has.
RESULTS ?= results
OFFLINE := PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1 PYTHONPATH="$(CURDIR)/build/tree:$(CURDIR)" \
	LOOPFUSE_CACHE_DIR="$(CURDIR)/build/cache" $(PYTHON)
SHELL := bash
.SHELLFLAGS := -o pipefail -c

gpu-check: gpu-tests gpu-bench gpu-gpt2

gpu-tests gpu-bench gpu-gpt2: tree | $(RESULTS)

$(RESULTS):
	mkdir -p "$@"

gpu-tests:
	$(OFFLINE) -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(OFFLINE) $(TEST) --targets cuda --ignore tests/test_triton_builds.py \
		--ignore tests/test_processors.py | tee "$(RESULTS)/gpu-tests.txt"

gpu-bench:
	$(OFFLINE) -m bench --device cuda --shapes both --jobs $(JOBS) \
		--output "$(RESULTS)/gpu-bench.json" | tee "$(RESULTS)/gpu-bench.md"

gpu-gpt2:
	$(OFFLINE) -m bench.gpt2 | tee "$(RESULTS)/gpu-gpt2.txt"
