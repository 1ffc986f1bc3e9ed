PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
WORKERS ?= 2
PARALLEL := --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

# The engine and the CPU kernels against their references, both protocols, and the public surface.
QUICK := tests/engine tests/kernels/test_cpu.py tests/server/test_openai.py \
	tests/server/test_kserve.py tests/repository/test_conformance.py tests/test_llm.py \
	tests/test_release.py

# The tests start many servers, and without bytecode each would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test quick coverage format lint wheel

serve: .venv/installed
	$(BIN)/despina serve $(MODEL) $(FLAGS)

test: .venv/installed
	$(BIN)/pytest $(PARALLEL) $(FLAGS)

quick: .venv/installed
	$(BIN)/pytest $(PARALLEL) $(QUICK) $(FLAGS)

coverage: export PYTHONPATH := $(CURDIR)/tests
coverage: .venv/installed
	$(BIN)/coverage erase
	$(BIN)/coverage run --module pytest $(PARALLEL) $(FLAGS); status=$$?; \
	$(BIN)/coverage combine --quiet && $(BIN)/coverage html && $(BIN)/coverage report && exit $$status

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/installed
	$(BIN)/pip wheel --disable-pip-version-check --no-deps --wheel-dir dist .

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@
