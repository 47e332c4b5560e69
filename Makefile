# PYTHON creates .venv. ARGS goes to the program that a target runs: make test ARGS="-k stream"
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
LOWEST := .venv-lowest
WHEELS := .wheels
CHECK_VERSION := import sys; sys.version_info >= (3, 11) or sys.exit("Trainport needs Python 3.11 or newer, and this is %d.%d. Name another: make install PYTHON=python3.12" % sys.version_info[:2])

.PHONY: help install demo serve test test-fast test-lowest check test-gpu gpu-report gpu-wheels bench chaos

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1\t\2/p' Makefile | expand -t 18

install: $(INSTALLED) ## Set up .venv

demo: install ## Start everything, train under DP and DDP, show the losses, stop
	@$(BIN)/python examples/demo.py

serve: install ## Run the service and a worker
	@exec $(BIN)/trainport up $(ARGS)

test: install ## Run the tests that need no GPU
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-fast: install ## Run those of them that start no program, but for property tests
	$(BIN)/pytest -n 2 --dist loadfile --fast $(ARGS)

test-lowest: $(LOWEST)/.installed ## Run them on the lowest versions that pyproject.toml allows
	$(LOWEST)/bin/pytest -n 2 --dist loadfile $(ARGS)

check: install ## Check style, types and imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: install ## Run the tests that need a GPU
	$(BIN)/pytest -m gpu $(ARGS)

# It installs nothing, since a machine with a GPU may have no network.
gpu-report: ## Run the GPU tests and benchmarks in under ten minutes, and write gpu-report.md
	@exec $(if $(wildcard $(INSTALLED)),$(BIN)/python -m tests.gpu.report,$(PYTHON) -m tests.gpu.report $(addprefix --wheels ,$(wildcard $(WHEELS)))) $(ARGS)

gpu-wheels: install ## Download what gpu-report needs on a machine that has only PyTorch
	$(BIN)/python -m tests.gpu.wheels $(WHEELS) $(ARGS)

bench: install ## Run the benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

chaos: install ## Run jobs through seeded faults and compare them with calm runs
	$(BIN)/python -m tests.chaos $(ARGS)

# pip, not python, marks a whole environment: without ensurepip, venv stops halfway.
$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || { echo "There is no $(PYTHON). Install Python 3.11 or newer, or name it: make install PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -c '$(CHECK_VERSION)'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/pip
	@echo "Installing into .venv. The first time takes some minutes: PyTorch is several GB."
	$(BIN)/python -m pip install --disable-pip-version-check -e ".[dev]"
	@touch $@

# Our own requirements get their lowest versions. What they need, and the tools, get the newest.
$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --disable-pip-version-check uv
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --only-binary :all: --no-deps --extra llm --extra mlflow --extra onnx --extra postgres --extra s3 --extra tensorboard --extra timm pyproject.toml --output-file $(LOWEST)/lowest.txt
	$(LOWEST)/bin/uv pip install --python $(LOWEST) --constraints $(LOWEST)/lowest.txt --editable ".[dev]"
	@touch $@
