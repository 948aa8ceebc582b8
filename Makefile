# Each target sets up the environment that it needs, and again when pyproject.toml changes.
PYTHON ?= python3
# Or each of the many processes that tests and benchmarks start would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-lowest lint bench

demo: .venv-demo/.installed
	.venv-demo/bin/python examples/demo.py

# xdist's own order leaves the slow files, which have few tests, to the end.
test: .venv/.installed
	@.venv/bin/python -m pytest -n auto --dist loadfile --no-loadscope-reorder $(ARGS)

# It installs and downloads nothing, so that it tests the machine's own CUDA build of torch. It fails without a GPU.
test-gpu:
	@PYTHONPATH=src HF_HUB_OFFLINE=1 TOKENLOOM_TEST_GPU=1 $(PYTHON) -m pytest tests/gpu -m gpu $(ARGS)

# Quick tests that between them use every core dependency, each at the oldest version that pyproject.toml allows.
LOWEST_TESTS = tests/promises/test_fixtures.py tests/recipe tests/read tests/cli/test_terminal.py \
	tests/tokenizer/test_hub_cache.py tests/tokenizer/test_fast_engine.py tests/preparing/test_processes.py
test-lowest: .venv-lowest/.installed
	@.venv-lowest/bin/python -m pytest $(LOWEST_TESTS) $(ARGS)

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# make bench CORPUS=file.jsonl DATA=folder ARGS="load --repeat 5"
bench: .venv-bench/.installed
	@.venv-bench/bin/python -m benchmarks $(if $(CORPUS),--corpus "$(CORPUS)") $(if $(DATA),--data "$(DATA)") $(ARGS)

# Tests import few of the installed modules, and Python compiles those on first use.
.venv/.installed: pyproject.toml .ci/torchtitan.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile -e ".[dev]"
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps --upgrade --target $(@D)/torchtitan -r .ci/torchtitan.txt
	touch $@

.venv-lowest/.installed: pyproject.toml .ci/lowest_versions.py
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python .ci/lowest_versions.py > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-compile -r $(@D)/requirements.txt -e . pytest zstandard
	touch $@

.venv-demo/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -e .
	touch $@

.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r benchmarks/requirements.txt -e .
	touch $@
