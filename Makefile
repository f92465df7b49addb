PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/python benchmarks/make_code_corpus.py data/python-source
	$(BIN)/python -m kfac_train.compare lm --data data/python-source --model llama --layers 2 \
		--width 96 --heads 3 --context 128 --batch-size 8 --max-steps 100 --val-tokens 32768 \
		--arms kfac-optimizer muon adamw --baselines adamw muon --trials 6 --search-holdout 0.005 \
		--budgets 0.4 0.7 1.4 --curve-points 1 --timing-steps 60

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-dev: setup.cfg pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ $(VENV)/.installed
