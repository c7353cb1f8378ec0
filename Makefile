# The interpreter that creates .venv: `make demo PYTHON=python3.12`.
PYTHON ?= python3
WORKERS ?= 2

BIN := .venv/bin
# The book runs no lesson, so its tools get a small environment of their own.
BOOK := .venv/book
PHASES := $(sort $(wildcard phase[0-9]*_*)) electives
LESSONS := $(sort $(wildcard phase*/lesson.ipynb))
NOTEBOOKS := $(LESSONS) $(sort $(wildcard electives/lessons/*.ipynb))
# One thread for each worker, or they fight over the cores.
PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS)
NBVAL := --nbval-lax --nbval-current-env

.PHONY: demo setup setup-dev test test-all test-arm lint notebooks book lab gpu-check

demo: setup
	$(BIN)/python -m course ladder

setup: .venv/installed
setup-dev: .venv/installed-dev

.venv/installed: requirements.txt
	@test -x $(BIN)/pip || { $(PYTHON) scripts/install.py --check && $(PYTHON) -m venv .venv; }
	$(BIN)/python scripts/install.py
	@touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/python -m pip install -r requirements-dev.txt
	@touch $@

$(BOOK)/installed: requirements-book.txt
	@test -x $(BOOK)/bin/pip || $(PYTHON) -m venv $(BOOK)
	$(BOOK)/bin/python -m pip install -r requirements-book.txt
	@touch $@

# Each file goes to one worker, which sets up its fixtures once. The slow files go first.
test: setup-dev
	files=$$($(BIN)/python -m course.selection) && \
	  $(PYTEST) --dist loadfile --no-loadscope-reorder $(NBVAL) $(LESSONS) tests $$files

test-all: export STEPLLM_SLOW = 1
test-all: export STEPLLM_REQUIRE := $(STEPLLM_REQUIRE),pypi
test-all: lint
	steps=$$($(BIN)/python -m course.engines) && $(BIN)/mypy $$steps
	$(PYTEST) --dist loadgroup -m "slow or not slow"
	$(PYTEST) --dist loadfile $(NBVAL) $(NOTEBOOKS)

test-arm:
	.ci/arm

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy course scripts $(PHASES)

# One after the other, so that no lesson's timings suffer from another's work.
notebooks: setup
	@for notebook in $(NOTEBOOKS); do \
	  $(BIN)/jupyter nbconvert --to notebook --execute --inplace \
	    --ExecutePreprocessor.record_timing=False $$notebook || exit 1; \
	done
	$(BIN)/jupyter nbconvert --to notebook --coalesce-streams --inplace $(NOTEBOOKS)

book: $(BOOK)/installed
	$(BOOK)/bin/python -m course book

lab: setup
	$(BIN)/jupyter lab

# Installs nothing: a GPU machine usually comes with a torch that matches its driver.
gpu-check:
	$(or $(wildcard $(BIN)/python),python3) -m electives.gpu_check
