PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint proto

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fedcore demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: install
	$(BIN)/python -m grpc_tools.protoc --proto_path=. --python_out=. --pyi_out=. fedcore/network/wire.proto
