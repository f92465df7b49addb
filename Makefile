PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo gpu-check test lint

# The rivals hold their peak rate, as in `race`, which saves the trials that would find that out.
RIVALS_SCHEDULE = --lr-schedule wsd --warmup-fraction 0.1 --cooldown-fraction 0.6

demo: $(VENV)/.installed
	$(BIN)/python benchmarks/make_code_corpus.py data/python-source
	$(BIN)/python -m kfac_train.compare lm --data data/python-source --model llama --layers 2 \
		--width 64 --heads 2 --context 64 --batch-size 16 --max-steps 120 --val-tokens 16384 \
		--arms kfac-optimizer muon adamw --baselines adamw muon \
		--arm "muon: $(RIVALS_SCHEDULE)" --arm "adamw: $(RIVALS_SCHEDULE)" \
		--trials 14 --search-holdout 0.005 --budgets 0.5 0.7 0.85 1.4 \
		--curve-points 1 --timing-steps 60

gpu-check: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu_check.py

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
