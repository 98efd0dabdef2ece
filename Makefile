PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint light

# make demo DATA_DIR=path uses real data in MNIST's layout instead of synthetic digits.
demo: export DATA_DIR := $(DATA_DIR)
demo: $(VENV)/.installed
	@set -e; work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
	[ -n "$$DATA_DIR" ] || $(BIN)/python examples/synthetic_digits.py "$$work/raw"; \
	$(BIN)/python -m towerfeed.datasets.mnist --data_dir="$${DATA_DIR:-$$work/raw}" \
		--output_dir="$$work/records"; \
	$(BIN)/python train_example.py --data_dir="$$work/records" --num_gpus=2 --seed=1

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p towerfeed
	$(BIN)/mypy train_example.py examples benchmarks

# Installs lite/ into a new environment, checks its size, and runs a PyTorch job there.
light:
	@set -e; work=$$(mktemp -d); trap 'rm -rf "$$work" lite/build lite/*.egg-info' EXIT; \
	unset PYTHONPYCACHEPREFIX; $(PYTHON) -m venv "$$work/venv"; \
	"$$work/venv/bin/pip" install --quiet ./lite; \
	size=$$(du -sm "$$work/venv" | cut -f1); \
	echo "The light install takes $$size MiB besides the framework."; \
	[ "$$size" -lt 381 ] || { echo "That is over 400 MB."; exit 1; }; \
	"$$work/venv/bin/pip" install --quiet --no-compile './lite[torch]' "$$(grep -o 'torch==.*' setup.cfg)"; \
	"$$work/venv/bin/python" tests/light_job.py "$$work"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@
