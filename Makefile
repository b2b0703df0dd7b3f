PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
PYTHONS ?= 3.11 3.12 3.13 3.14 3.15
RELEASES ?= 2.14 2.15
FREED_SLICE := $(patsubst %,tests/%.py,runtime/test_api runtime/test_cache runtime/test_gradients frontend/test_fast_path \
	native_kernels/test_kernels schedule/test_writes host/test_threads)
PORTABLE_TESTS := $(addprefix tests/,native_kernels llvm runtime exporting report)

.PHONY: demo test test-sweeps test-freed test-decoder test-pythons test-latest test-releases test-aarch64
.PHONY: test-windows test-macos test-torchao test-missing-names test-saved memory lint bench peers conformance cliffs
.PHONY: fuzz fuzz-numerics fuzz-gradients fuzz-layouts fuzz-loops fuzz-loader

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py

# Idle threads must sleep, or they take the cores from the other test processes.
test: $(VENV)/.installed-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m "not sweep" $(ARGS)

test-sweeps: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m sweep

# glibc fills what is freed, so that native code which reads it goes wrong at once.
test-freed: $(VENV)/.installed-dev
	PYTHONMALLOC=malloc MALLOC_PERTURB_=2 $(MAKE) test ARGS="$(FREED_SLICE)"

test-decoder:
	tools/on_pythons.sh decoder "$(PYTHONS)"

# Not part of CI, as PyTorch is a large download for each version.
test-pythons:
	tools/on_pythons.sh interpreter "$(PYTHONS)" \
		$(or $(ARGS),tests/frontend tests/runtime tests/dispatch tests/control_flow tests/test_models.py)

# Not part of CI either: it takes whichever PyTorch is newest on PyPI today.
test-latest:
	tools/on_pythons.sh latest $(lastword $(PYTHONS)) $(ARGS)

test-releases:
	for release in $(RELEASES); do tools/on_pythons.sh release $(firstword $(PYTHONS)) $$release $(ARGS) || exit; done

# Nor is this, which takes about ten minutes. The shapes of other targets' vectors are tried on the host.
test-aarch64: | $(BIN)/python
	tools/under_qemu.sh $(BIN)/python $(or $(ARGS),tests/native_kernels tests/schedule tests/llvm -k "not avx")

# The kernels', the runtime's and the saving tests, with Python for Windows under Wine.
test-windows: | $(BIN)/python
	tools/under_wine.sh $(BIN)/python -m pytest -o addopts=--import-mode=importlib -n 2 --dist loadfile -m "not sweep" \
		$(or $(ARGS),$(PORTABLE_TESTS))

# Nothing runs. The kernels are compiled to Mach-O, and PyTorch's wheel is asked for what they import.
test-macos: $(VENV)/.installed-dev
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
		--platform macosx_14_0_arm64 --dest .pythons/macos $(TORCH)
	$(BIN)/python -m pytest tests/llvm/test_macos.py $(ARGS)

# torchao is kept apart, since transformers imports it wherever it is installed.
test-torchao: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .pythons/torchao torchao
	PYTHONPATH=.pythons/torchao $(BIN)/python -m pytest tests/quantization/test_other_libraries.py

test-missing-names: $(VENV)/.installed-dev
	$(BIN)/python tests/host/missing_names.py $(ARGS)

memory: $(VENV)/.installed-dev
	$(BIN)/python tests/host/memory.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=tools $(BIN)/lint-imports

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/bench.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/precisions.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/narrow_models.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/narrow_ops.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/assorted.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/sizes.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/capture.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/training.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/serving.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/stalls.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/loading.py)

# Without their dependencies, OpenVINO and its quantizer come without telemetry. The rest are in the extra.
peers: $(VENV)/.installed-peers
	$(BIN)/python -m pip install --quiet --no-deps openvino nncf

conformance: $(VENV)/.installed-dev
	$(BIN)/python tests/conformance $(ARGS)

# Otherwise glibc returns each large result to the system, and page faults drown both sides' work.
cliffs: $(VENV)/.installed-dev
	MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000 $(BIN)/python tests/conformance/cliffs.py $(ARGS)

fuzz: $(VENV)/.installed-dev
	$(BIN)/python tests/fuzz $(ARGS)

fuzz-numerics: $(VENV)/.installed-dev
	$(BIN)/python tests/fuzz_numerics $(ARGS)

fuzz-gradients: $(VENV)/.installed-dev
	$(BIN)/python tests/autograd/fuzz_gradients.py $(ARGS)

fuzz-layouts: $(VENV)/.installed-dev
	$(BIN)/python tests/exporting/fuzz_layouts.py $(ARGS)

fuzz-loops: $(VENV)/.installed-dev
	$(BIN)/python tests/control_flow/fuzz_loops.py $(ARGS)

fuzz-loader: $(VENV)/.installed-dev
	$(BIN)/python tests/exporting/fuzz_loader.py $(ARGS)

# Not part of CI, as it downloads pretrained models.
test-saved: $(VENV)/.installed-dev
	$(BIN)/python tests/exporting/real_models.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python tests/exporting/real_generators.py)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[$*]'
	touch $@
