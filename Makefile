PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --no-compile -c constraints.txt
# Many tests mostly wait, so this suits two cores.
WORKERS ?= 4

# Without bytecode, every start of a worker compiles torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test end-to-end llama-cpp quick lint gpu

setup: .venv/.all

demo: .venv/.train
	$(BIN)/orch launch recipes/quickstart.yaml --provider local --preempt-at 7 --name demo-$$(date +%m%d-%H%M%S)

test: .venv/.all
	$(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

end-to-end: .venv/.all
	$(BIN)/pytest -n $(WORKERS) -m end_to_end $(ARGS)

llama-cpp: .venv/.all
	$(BIN)/python -m trainers.export.gguf.install
	$(BIN)/pytest -n 2 -m llama_cpp tests/trainers/export/gguf $(ARGS)

quick: .venv/.all
	$(BIN)/pytest -n $(WORKERS) -m "not slow and not cloud and not long" $(ARGS)

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing, and takes the torch that is there.
gpu:
	$(if $(wildcard .venv/.train .venv/.all),$(BIN)/python,$(PYTHON)) benchmarks/gpu.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.train: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e ".[train]"
	touch $@

.venv/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -e ".[train,cloud,gguf,serve,trackers,dev]"
	$(BIN)/python -m compileall -qq -j0 .venv/lib orch orchestrator trainers || true  # A few files are not valid Python.
	touch $@ .venv/.train
