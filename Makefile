PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# tests/conftest.py orders the work for xdist.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
C_SOURCES = $(shell find gatekeeper-kmod fixtures validation tests -name '*.[ch]')

.PHONY: setup test-tools demo test quick lint format bochs boots soak matrix deployment fuzz sweep
.PHONY: stacks benchmark checks scale slow lock clean

setup: $(VENV)/.installed  ## system packages and .venv
	@sh tools/install-packages

$(VENV)/.installed: requirements.txt pyproject.toml setup.py
	sh tools/install-packages
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --require-hashes -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --config-settings editable_mode=compat -e .
	touch $@

test-tools: setup  ## a browser for the report, Java and Maven for Ghidra, and rpmbuild
	@command -v chromium >/dev/null || sh tools/install-packages chromium
	@command -v mvn >/dev/null && command -v javac >/dev/null || \
		sh tools/install-packages maven default-jdk-headless
	@sh tools/install-packages rpm

demo: setup  ## retrofit a stock kernel, and show a stray write being stopped
	@$(BIN)/kofferdam demo

test: lint test-tools  ## all that CI runs
	$(PYTEST)

quick: lint test-tools  ## the tests that boot nothing
	$(PYTEST) -m 'not guest and not bochs and not boots and not wide and not deployment'

TIERS ?= bochs fuzz sweep benchmark checks scale matrix soak stacks deployment boots
slow: setup  ## each of TIERS in turn, with a summary; RESUME=1 skips those that have passed
	@$(BIN)/python -m tools.slow $(if $(RESUME),--resume) $(TIERS)

bochs: setup  ## gates and keys under IBT; run it after changing either
	$(BIN)/pytest -m bochs

# The tests in this file need the memory of the shared guests, so they get a run of their own.
CROWDED := tests/guest/compartments/test_virtual_keys.py
boots: setup  ## five boots of each kernel under the witness, and the other slow guest tests
	$(PYTEST) -m boots -rP --ignore $(CROWDED); first=$$?; \
		$(PYTEST) -m boots -rP $(CROWDED) && exit $$first

soak: setup  ## twelve modules for ten minutes under memory pressure, a hundred reloads, stress-ng twice
	$(PYTEST) -m soak -rP

matrix: setup  ## the whole job on each kernel and boot option; rewrites the support table
	@sh tools/install-packages bc bison flex libelf-dev libssl-dev pahole
	$(PYTEST) -m matrix --support-table

stacks: setup  ## storage, network and failures, and a whole Debian, against stock
	@sh tools/install-packages e2fsprogs genext2fs mmdebstrap uidmap
	$(PYTEST) -m stacks -rP --show-capture stdout

deployment: test-tools  ## Secure Boot, install and Ansible on Debian systems; closed modules; a token
	@sh tools/install-packages ansible-core clang-16 dmsetup e2fsprogs genext2fs \
		libengine-pkcs11-openssl mmdebstrap openssh-client softhsm2 uidmap
	$(PYTEST) -m deployment

FUZZ ?= 30
fuzz: setup  ## FUZZ times as many damaged inputs as `test` tries
	$(BIN)/pytest --numprocesses 2 -m fuzz --fuzz $(FUZZ) -rP --show-capture stdout

sweep: setup  ## rewrite and verify every module of the stock kernels, against the limits
	$(BIN)/python -m tools.sweep

benchmark: setup  ## counts and times, against their targets
	$(BIN)/python -m tools.benchmark

checks: setup  ## the time that software checks add to modules' code, on this CPU
	$(BIN)/python -m tools.benchmark_checks

scale: setup  ## the time and memory of retrofit with 16, 160 and 1,000 modules
	$(BIN)/python -m tools.benchmark_scale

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
