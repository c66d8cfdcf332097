PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
DEMO_READY := $(VENV)/.demo-installed

# The tests that also run under AddressSanitizer and on the oldest frameworks.
NATIVE_TESTS := tests/core $(wildcard tests/adapters/test_*.py tests/api/test_*.py) tests/api/model
NATIVE_TESTS += tests/api/serving/test_batching.py
THREAD_TESTS := tests/core/copy/test_threads.py
GPU_TESTS := tests/adapters/cuda
# WORKERS=0 runs the tests in one process.
WORKERS ?= auto

# A build compiles only what no earlier build has compiled with the same flags.
export CXX := $(PYTHON) "$(CURDIR)/.ci/reuse_objects.py" $(CXX)
# Most installed modules are never imported. Python compiles the others on first use, and must keep the result.
export PIP_COMPILE := false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-downloads test-native sanitize fuzz lint format bench gpu-kit docs site wheels test-wheels clean

setup: $(READY)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(READY): EXTRAS := dev
$(DEMO_READY): EXTRAS := torch,ort,onnx

# A strict editable install links each file, which mypy needs; so a new file needs a new install.
$(READY) $(DEMO_READY): pyproject.toml setup.py constraints.txt $(shell find core/native) $(shell find api core adapters -type d ! -name __pycache__) | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$(EXTRAS)]' --config-settings editable_mode=strict
	touch $@ $(DEMO_READY)

demo: $(DEMO_READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal
	$(BIN)/pytest -q $(GPU_TESTS) --simulated-gpu

test-downloads: $(READY)
	$(BIN)/pytest -q -m download

# Installs nothing, so that VENV can name an environment with other versions.
test-native:
	$(BIN)/pytest -q $(NATIVE_TESTS)

# AddressSanitizer holds freed memory back, so the resident size means nothing under it.
# ThreadSanitizer has a thread of its own, and allows no new ones after a fork.
sanitize: $(READY)
	bash .ci/sanitize address $(BIN)/python -m pytest -q --capture=sys $(NATIVE_TESTS) -k 'not resident_size'
	bash .ci/sanitize thread $(BIN)/python -m pytest -q --capture=sys $(THREAD_TESTS) -k 'not after_fork'

fuzz: $(READY)
	$(BIN)/pip install --quiet atheris
	for name in fuzz/*.py; do bash .ci/sanitize fuzz $(BIN)/python $$name -max_total_time=600 || exit; done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typing
	$(BIN)/pyright --pythonpath $(BIN)/python tests/typing
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(READY)
	for name in everyday handoff backends openvino_model litert_model gradients generate memory views kernel sweep scaling tables files serving batcher gpu; do $(BIN)/python benchmarks/$$name.py || exit; done

# KIT_PYTHON must be of the release that the machine with the GPU has.
KIT_PYTHON ?= python3.12
gpu-kit:
	bash .ci/gpu_kit/build $(KIT_PYTHON) build/gpu-kit

docs: $(READY)
	$(BIN)/python docs/tables.py

# The API reference formats its signatures with ruff.
site: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

wheels:
	$(PYTHON) wheels/build.py

test-wheels: wheels
	$(PYTHON) wheels/run_tests.py

clean:
	rm -rf $(VENV) build dist *.egg-info
