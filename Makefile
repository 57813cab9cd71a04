PYTHON ?= python3
BIN := .venv/bin
# The tests start the commands a hundred times, and must not compile them each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-system test-engine fuzz crds constraints

demo: .venv/demo
	@$(BIN)/gpupoold demo

# The tests mostly wait for a control plane, so more workers than cores pays.
test: .venv/dev
	$(BIN)/pytest --numprocesses 4 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root on Debian: builds the image, and runs the chart on a real kubelet.
test-system: .venv/dev
	PYTHON=$(abspath $(BIN))/python tests/system/run

# Downloads vLLM, llama.cpp and small models into the user's cache, and runs them on the CPU.
test-engine: .venv/engine
	$(BIN)/pytest tests/contract -m vllm
	$(BIN)/pytest tests/real_engine

# Runs each test of tests/fuzz for a minute, guided by coverage.
fuzz: .venv/fuzz
	$(BIN)/python -m tests.fuzz

crds: .venv/dev
	$(BIN)/gpupoold manifests > crds/gpupoold.yaml

# Pins the newest versions that pyproject.toml allows.
constraints:
	rm -rf .venv
	: > constraints.txt
	$(MAKE) .venv/engine .venv/fuzz .venv/router
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo: EXTRAS = sandbox
.venv/dev: EXTRAS = dev
.venv/engine: EXTRAS = engine
.venv/fuzz: EXTRAS = fuzz
.venv/router: EXTRAS = router
.venv/demo .venv/dev .venv/engine .venv/fuzz .venv/router: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@touch $@
