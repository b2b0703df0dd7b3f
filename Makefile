PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
PYTHONS ?= 3.11 3.12 3.13 3.14

.PHONY: demo test test-sweeps test-decoder test-pythons test-latest test-aarch64 memory lint bench peers conformance fuzz fuzz-loader test-saved

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py

# Idle threads must sleep, or they take the cores from the other test processes.
test: $(VENV)/.installed-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m "not sweep" $(ARGS)

test-sweeps: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m sweep

test-decoder:
	tools/on_pythons.sh decoder "$(PYTHONS)"

# Not part of CI, as PyTorch is a large download for each version.
test-pythons:
	tools/on_pythons.sh interpreter "$(PYTHONS)" \
		$(or $(ARGS),tests/decoder tests/frontend tests/runtime tests/capture tests/test_models.py)

# Not part of CI either: it takes whichever PyTorch is newest today.
test-latest:
	tools/on_pythons.sh latest $(lastword $(PYTHONS)) $(ARGS)

# Nor is this, which takes about ten minutes. The shapes of other targets' vectors are tried on the host.
test-aarch64: | $(BIN)/python
	tools/under_qemu.sh $(BIN)/python $(or $(ARGS),tests/native -k "not avx")

memory: $(VENV)/.installed-dev
	$(BIN)/python tests/hardening/memory.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=tools $(BIN)/lint-imports

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/bench.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/sizes.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/capture.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/training.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/serving.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/loading.py)

# OpenVINO's dependencies are its telemetry and NumPy, which is there already.
peers: $(VENV)/.installed-peers
	$(BIN)/python -m pip install --quiet --no-deps openvino

conformance: $(VENV)/.installed-dev
	$(BIN)/python tests/conformance $(ARGS)

fuzz: $(VENV)/.installed-dev
	$(BIN)/python tests/fuzz $(ARGS)

fuzz-loader: $(VENV)/.installed-dev
	$(BIN)/python tests/saving/fuzz_loader.py $(ARGS)

# Not part of CI, as it downloads pretrained models.
test-saved: $(VENV)/.installed-dev
	$(BIN)/python tests/saving/real_models.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[$*]'
	touch $@
