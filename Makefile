PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint reference bench

demo: .venv/with-core
	$(BIN)/wmeval demo

test: .venv/with-dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/with-dev
	$(BIN)/python -m tools.generate_reference

bench: .venv/with-bench
	$(BIN)/pip install --quiet --no-deps av2 universal_pathlib pathlib_abc  # av2's own list brings a second OpenCV
	$(BIN)/python -m benchmarks $(CASES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
