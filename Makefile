PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
C_SOURCES = $(wildcard gatekeeper-kmod/*.[ch] fixtures/*.[ch] validation/*.[ch] tests/*.c)

.PHONY: setup browser demo test quick lint format bochs boots soak sweep benchmark lock clean

setup: $(VENV)/.installed  ## system packages and .venv
	@sh tools/install-packages

$(VENV)/.installed: requirements.txt pyproject.toml setup.py
	sh tools/install-packages
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --require-hashes -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --config-settings editable_mode=compat -e .
	touch $@

browser: setup  ## for the tests of the report
	@command -v chromium >/dev/null || sh tools/install-packages chromium

demo: setup  ## retrofit a stock kernel, and show a stray write being stopped
	@$(BIN)/kofferdam demo

test: lint browser  ## all that CI runs
	$(PYTEST)

quick: lint browser  ## the tests that boot nothing
	$(PYTEST) -m 'not guest and not bochs and not boots'

bochs: setup  ## gates and keys under IBT; run it after changing either
	$(BIN)/pytest -m bochs

boots: setup  ## five boots of each kernel under the witness, and the other slow guest tests
	$(PYTEST) -m boots -rP

soak: setup  ## twelve modules for ten minutes under memory pressure, a hundred reloads, stress-ng
	$(PYTEST) -m soak -rP

sweep: setup  ## rewrite and verify every module of the stock kernels, against the limits
	$(BIN)/python -m kofferdam.sweep

benchmark: setup  ## counts and times, against their targets
	$(BIN)/python -m kofferdam.benchmark

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: setup
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(C_SOURCES)

lock:  ## needs uv
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --generate-hashes \
		--custom-compile-command 'make lock' pyproject.toml -o requirements.txt

clean:
	rm -rf $(VENV) build dist *.egg-info .*_cache
