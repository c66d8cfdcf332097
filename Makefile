PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: setup demo test test-downloads sanitize lint format bench docs clean

setup: $(READY)

# A strict editable install links each file, which mypy needs; so a new file needs a new install.
$(READY): pyproject.toml setup.py constraints.txt $(shell find core/native) $(shell find api core adapters -type d ! -name __pycache__)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]' --config-settings editable_mode=strict
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest -q

test-downloads: $(READY)
	$(BIN)/pytest -q -m download

sanitize: $(READY)
	bash .ci/sanitize $(BIN)/python

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(READY)
	for name in handoff model memory; do $(BIN)/python benchmarks/$$name.py || exit; done

docs: $(READY)
	$(BIN)/python docs/tables.py

clean:
	rm -rf $(VENV) build dist *.egg-info
