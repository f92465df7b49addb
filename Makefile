PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/python benchmarks/make_code_corpus.py data/python-source
	$(BIN)/python -m kfac_train.compare lm --data data/python-source --model llama --layers 2 \
		--width 96 --heads 3 --context 128 --max-steps 200 --val-tokens 65536 \
		--arms kfac-optimizer muon adamw --baselines adamw --budgets 0.3 0.45 0.65 \
		--curve-points 2 --timing-steps 100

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
