PYTHON ?= python3
VENV ?= .venv
# AUTO builds the CUDA kernels when nvcc is found; ON and OFF force it.
CUDA ?= AUTO
# A development build has one architecture. Its PTX also runs on every newer GPU.
CUDA_ARCH ?= 75
STRICT ?= OFF
# How many processes share the tests. With 0, pytest runs them itself.
WORKERS ?= 0

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
NATIVE = $(shell find csrc tests/emulator -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build emulator demo test test-frameworks benchmarks lint format sanitize wheel gpu-check \
  gpu-papers rehearse launches clean

$(VENV)/.installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

build: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable . -C build-dir=build/dev \
	  -C cmake.define.REGDEEP_CUDA=$(CUDA) -C cmake.define.REGDEEP_STRICT=$(STRICT) \
	  -C 'cmake.define.REGDEEP_CUDA_ARCHITECTURES=$(CUDA_ARCH)'

demo: build
	$(BIN)/python -m examples.demo $(ARGS)

# The tests would build it themselves, but this can run while pip installs.
emulator:
	$(PYTHON) -m tests.emulator.library

test: build emulator
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-frameworks: build
	$(BIN)/pip install --quiet -r requirements-dev.txt lightning
	$(BIN)/python -m pytest tests/optim/test_frameworks.py

sanitize: ARGS ?= --hypothesis-profile=long
sanitize: $(VENV)/.installed
	$(BIN)/python -m tools.sanitize $(ARGS)

# libgomp stays outside the wheel, so that the kernels share torch's threads.
wheel: $(VENV)/.installed
	$(BIN)/python -m build --no-isolation --outdir build/unrepaired -C cmake.define.REGDEEP_CUDA=ON \
	  -C cmake.define.REGDEEP_CUDA_ARCHITECTURES=release
	$(BIN)/auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/unrepaired/*.whl
	mv build/unrepaired/*.tar.gz dist/
	rm -r build/unrepaired

benchmarks: build
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.installed
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# Uses the torch and the build tools that $(PYTHON) already has, and no network.
gpu-check: $(if $(findstring --rehearse,$(ARGS)),build emulator)
	$(PYTHON) -m tools.gpu_check $(ARGS)

# Uses the build that gpu-check left. Repeat it until it succeeds: each call stops within ten minutes.
gpu-papers: ARGS ?= decay stagewise multiscale resnet dictionary
gpu-papers:
	cd build/gpu-check && PYTHONPATH=site $(PYTHON) -m benchmarks.papers --size=paper --device=cuda \
	  --seconds=560 --data='$(abspath $(or $(DATA),$(error Set DATA to the folder of images)))' \
	  --out='$(abspath out/papers)' $(ARGS)

# What .ci/run calls, while the tests share its cores.
rehearse: build emulator
	$(BIN)/python -m tools.gpu_check --rehearse --seconds=1500

launches: build emulator
	$(BIN)/python -m tools.launches $(ARGS)
	$(BIN)/python -m tools.instructions

clean:
	rm -rf build dist out
