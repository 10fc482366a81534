PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal
LOWEST := .venv-lowest
COMMA := ,

# The CUDA version that the NVIDIA driver supports, or nothing if there is no driver.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)
GPU := $(if $(DRIVER),$(if $(filter 12,$(DRIVER)),cuda12,cuda13))
# The tests compile the kernels with NVRTC, which needs no driver.
COMPILER := $(or $(GPU),$(if $(filter Linux,$(shell uname)),nvrtc))

BENCH_OPTIONS := $(if $(DATA),--data $(DATA)) $(if $(AGAINST),--against $(AGAINST))

# What `make test-lowest` runs: quick tests, on the CPU engine only.
LOWEST_TESTS := $(addprefix tests/,engines/test_accuracy.py::test_every_kernel_matches_the_reference \
	engines/test_budget.py engines/test_penalty.py test_batch.py test_estimator.py \
	test_forecaster.py series/test_many.py test_storage.py data/test_files.py data/test_frames.py)
LOWEST_OPTIONS := -m 'not gpu' -k 'not (emulated or from_a_gpu or a_kill_during)'

.PHONY: demo test test-architectures test-lowest lint docs image-check bench gpu-check

demo: .venv/with-product $(GPU:%=.venv/with-%)
	$(BIN)/gpu-krls sweep --dataset mackey-glass --width 0.5,0.7,1 --threshold 1e-4,1e-3,1e-2 --lags 6,7,8

# The doctor compiles the CPU engine, which each worker would otherwise do for itself.
test: .venv/with-test $(COMPILER:%=.venv/with-%)
	$(BIN)/gpu-krls doctor --device cpu
	$(PYTEST) -m 'not repeat'

test-architectures: .venv/with-test $(COMPILER:%=.venv/with-%)
	$(PYTEST) -m repeat tests/engines/test_compilation.py

# CI runs this beside other steps, where BLAS's threads would only wait for each other.
test-lowest: $(LOWEST)/installed
	NUMBA_CACHE_DIR=$(abspath $(LOWEST))/compiled OPENBLAS_NUM_THREADS=1 $(LOWEST)/bin/python \
		-m pytest -q -o cache_dir=$(LOWEST)/pytest $(LOWEST_OPTIONS) $(LOWEST_TESTS)

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/hadolint docker/Dockerfile

docs: .venv/with-docs
	$(BIN)/python -m sphinx -W --keep-going -q -b html docs/api build/api

# Needs root on Debian, with buildah and debootstrap. CUDA=12 checks the other image.
image-check:
	.ci/image $(CUDA)

bench: .venv/with-test .venv/with-bench
	$(BIN)/python -m bench $(BENCH_OPTIONS)

gpu-check: .venv/with-test $(GPU:%=.venv/with-%)
	$(if $(GPU),$(BIN)/python -m pip install --quiet himalaya)
	$(BIN)/python -m bench.gpu_check $(BENCH_OPTIONS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One extra, or several with commas between them.
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.$(if $(filter product,$*),,[$*])'
	@touch $@ $(addprefix .venv/with-,$(subst $(COMMA), ,$*))

$(LOWEST)/installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python .ci/lowest.py >$(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --only-binary :all: \
		--requirement $(LOWEST)/pins.txt --editable .
	@touch $@
