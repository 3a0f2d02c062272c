PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test lint bench gpu gpu-packages docs

run: $(INSTALLED)
	$(BIN)/python examples/quickstart.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n auto --dist loadgroup

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

# Where there is no .venv, a Python that has torch is used as it is, so that this needs no network.
HAS_TORCH = $(PYTHON) -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
gpu:
	@if [ ! -e $(INSTALLED) ] && $(HAS_TORCH); then exec $(PYTHON) -m benchmarks.gpu $(ARGS); fi; \
	$(MAKE) --silent $(INSTALLED) && exec $(BIN)/python -m benchmarks.gpu $(ARGS)

# What `make gpu` needs that such a Python is likely to lack. They are pure Python, so any machine can fetch them.
gpu-packages:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --upgrade --target build/gpu-packages \
		lark filecheck expecttest liger-kernel==0.8.7

docs: $(INSTALLED)
	$(BIN)/python -m benchmarks.publish $(RECORD)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
