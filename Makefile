PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-gpu benchmark gpu-report settings

demo: .venv/installed
	$(BIN)/accelerate launch train.py demo
	$(BIN)/python sample.py runs/demo --steps 2 --out samples.png

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

test-gpu: .venv/installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --device=cuda

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks

gpu-report: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_report

settings: .venv/installed
	$(BIN)/python docs/settings_page.py > docs/settings.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/installed
