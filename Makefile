PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEW_PYTHON ?= $$(.ci/new-python)
NEWEST_VENV ?= .venv-newest
CUDA_VENV ?= .venv-cuda
# What a sweep and its tests import beside jax, flax, optax, xarray, scikit-learn and their own needs.
GPU_KIT ?= build/gpu-kit
GPU_KIT_PACKAGES := cloudpickle lazy-loader psutil safetensors tqdm iniconfig pluggy pytest
OLDEST_JAX := $(shell sed -n 's/.*"jax>=\([0-9.]*\).*/\1/p' pyproject.toml)

# The suite switches off XLA's optimiser to save time. These few tests also run with it, as users
# do. A compilation that hangs cannot be interrupted, so a watchdog ends the process.
CROSS_SECTION := -q -p no:cacheprovider -o faulthandler_timeout=120 \
	-o faulthandler_exit_on_timeout=true \
	tests/noise/test_sampling.py::test_quantile_matches_scipy \
	tests/nn/test_faithful.py::test_a_small_rnn_compiles_under_xlas_default_flags \
	tests/train/test_any_model.py::test_a_linen_wrapper_is_swept_stored_and_resumed \
	'tests/train/test_any_model.py::test_a_schedule_advances_once_for_each_optimizer_step[recurrent]' \
	'tests/tuning/test_sweep.py::test_a_member_equals_the_same_fit_alone[build-15]' \
	tests/programs \
	tests/tuning/test_sweep.py::test_a_convolution_is_stepped_from_python_and_equals_its_fit

.PHONY: demo install test oldest-jax newest-jax lint docs gpu-kit gpu-report check-cuda

demo: $(VENV)/.product
	$(BIN)/whiteout tune

install: $(VENV)/.tools $(NEWEST_VENV)/.tests

test: $(VENV)/.tools
	$(BIN)/pytest -n 2 --dist loadfile

oldest-jax: $(VENV)/.tools
	$(BIN)/pip install --quiet 'jax==$(OLDEST_JAX)' flax
	XLA_FLAGS= $(BIN)/pytest $(CROSS_SECTION)

newest-jax: $(NEWEST_VENV)/.tests
	XLA_FLAGS= $(NEWEST_VENV)/bin/pytest $(CROSS_SECTION)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.tools
	$(BIN)/mkdocs build

# Installs nothing, since a GPU's host often cannot. Carry the folder that `make gpu-kit` fills.
gpu-report:
	PYTHONPATH=$(CURDIR):$(abspath $(GPU_KIT)):$$PYTHONPATH $(PYTHON) scripts/gpu_report.py $(ARGS)

gpu-kit: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(GPU_KIT) $(GPU_KIT_PACKAGES)

check-cuda: $(CUDA_VENV)/.compiler
	$(CUDA_VENV)/bin/python scripts/check_cuda.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.tools: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.product

$(NEWEST_VENV)/.tests: pyproject.toml
	python=$(NEW_PYTHON) && "$$python" -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/pip install --quiet --no-compile --editable . chex equinox hypothesis 'pytest>=9'
	touch $@

# CUDA's compiler and XLA's plugin, without the libraries that only running would need.
$(CUDA_VENV)/.compiler: pyproject.toml
	python=$(NEW_PYTHON) && "$$python" -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet --no-compile --editable . nvidia-cuda-nvcc
	version=$$($(CUDA_VENV)/bin/python -c 'import jax; print(jax.__version__)') && \
	$(CUDA_VENV)/bin/pip install --quiet --no-deps jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
	touch $@
