PYTHON ?= python3
BIN := .venv/bin
OLDEST_TORCH := .venv/torch-2.11
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
# Most installed modules are never imported, so CI compiles each on its first import, which must write the bytecode.
PIP_INSTALL := $(BIN)/pip install $(if $(CI),--no-compile)
# The exception is torch, which all test workers would compile at once. An idle core compiles it during the installation.
COMPILE_BYTECODE := $(BIN)/python -m compileall -qq -x '/(testing|tests|benchmarks)/'
SITE_PACKAGES = $$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install-test test test-quick lint

demo: .venv/.installed
	$(BIN)/reid-dist demo

install-test: .venv/.installed-all $(OLDEST_TORCH)/.installed .venv/.compiled

# A third worker uses the CPU time that the others spend waiting for Ray, SLURM and timeouts.
test: install-test
	$(PYTEST) --numprocesses 3 --dist loadfile --no-loadscope-reorder
	PYTHONPATH=$(abspath $(OLDEST_TORCH)) $(PYTEST) --numprocesses 2 tests/distributed/test_gradients.py tests/training/test_fake_cuda.py

test-quick: .venv/.installed-all
	$(PYTEST) --numprocesses 2 --dist worksteal -m "not slow"

lint: .venv/.installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --editable .
	touch $@

# DeepSpeed's installer looks for torch, so the extras come second.
.venv/.installed-all: .venv/.installed
	$(PIP_INSTALL) --editable ".[dali,deepspeed,ray,onnx,video,mlflow,wandb,dev]"
	touch $@

.venv/.compiled: .venv/.installed
	-$(COMPILE_BYTECODE) $(foreach package,torch torchvision timm sympy,"$(SITE_PACKAGES)/$(package)")
	touch $@

# The oldest supported torch. It shares the CUDA libraries of the newest, which it loads but never calls on a CPU.
$(OLDEST_TORCH)/.installed: | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade --no-deps --no-compile --target $(OLDEST_TORCH) torch==2.11.0 torchvision==0.26.0
	ln -sfn "$(SITE_PACKAGES)/nvidia" $(OLDEST_TORCH)/nvidia
	-$(COMPILE_BYTECODE) $(OLDEST_TORCH)/torch
	touch $@
