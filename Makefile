PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2
# Between them, these call every dependency.
OLDEST_TESTS := tests/cli tests/reporting tests/runner/test_cells.py tests/data/test_tables.py \
	tests/calibration/test_scores.py tests/fitting/test_saving.py \
	tests/test_contract.py::test_the_record

.PHONY: demo test test-slow test-oldest lint site lessons

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/lessons-installed: .venv/installed
	$(BIN)/pip install --quiet --editable ".[lessons]"
	touch $@

# Each "name>=version" in pyproject.toml becomes the constraint name==version.
# An old pandas cannot read the time zones of a new dateutil, and does not say so itself.
.venv-oldest/installed: pyproject.toml Makefile
	$(PYTHON) -m venv --clear .venv-oldest
	sed -En 's/.*"([a-z0-9-]+)(\[.*\])?>=([0-9.]+)".*/\1==\3/p' $< > .venv-oldest/bounds.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/bounds.txt \
		--editable ".[dask]" hypothesis pytest "python-dateutil<3"
	touch $@

demo: .venv/installed
	$(BIN)/gpssm compare kink

test: .venv/installed
	$(PYTEST) --dist loadfile

test-slow: .venv/installed
	$(PYTEST) -m slow

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest $(OLDEST_TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

site: .venv/installed
	$(BIN)/python docs/gather.py
	$(BIN)/mkdocs build

lessons: .venv/lessons-installed
	$(BIN)/jupytext --quiet --sync studies/lessons/*.py
	$(BIN)/jupyter lab studies/lessons/1_the_model.ipynb
