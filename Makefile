PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: setup demo test test-downloads sanitize fuzz lint format bench docs clean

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
	$(BIN)/pytest -q tests/cuda --simulated-gpu

test-downloads: $(READY)
	$(BIN)/pytest -q -m download

# AddressSanitizer holds freed memory back, so the resident size means nothing under it.
# ThreadSanitizer has a thread of its own, and allows no new ones after a fork.
sanitize: $(READY)
	bash .ci/sanitize address $(BIN)/python -m pytest -q --capture=sys tests/core tests/adapters tests/api -k 'not resident_size'
	bash .ci/sanitize thread $(BIN)/python -m pytest -q --capture=sys tests/core/test_threads.py -k 'not after_fork'

fuzz: $(READY)
	$(BIN)/pip install --quiet atheris
	for name in fuzz/*.py; do bash .ci/sanitize fuzz $(BIN)/python $$name -max_total_time=600 || exit; done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(READY)
	for name in handoff backends model openvino_model memory views kernel sweep scaling files serving gpu; do $(BIN)/python benchmarks/$$name.py || exit; done

docs: $(READY)
	$(BIN)/python docs/tables.py

clean:
	rm -rf $(VENV) build dist *.egg-info
