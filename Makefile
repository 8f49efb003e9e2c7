PYTHON ?= python3
VENV ?= .venv
# AUTO builds the CUDA kernels when nvcc is found; ON and OFF force it.
CUDA ?= AUTO
# A development build has one architecture. Its PTX also runs on every newer GPU.
CUDA_ARCH ?= 75
STRICT ?= OFF
# How many processes share the tests. With 0, pytest runs them itself.
WORKERS ?= auto

BIN := $(abspath $(VENV))/bin
# The GPU targets run without this, since the torch in $(VENV) may have no CUDA.
IN_VENV := PATH="$(BIN):$$PATH"
PIP := $(IN_VENV) pip --quiet --disable-pip-version-check
# The workers share the cores, so an idle thread must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(IN_VENV) python -m pytest -n $(WORKERS) --dist worksteal
NATIVE = $(shell find csrc tests/emulator -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
needs = $(1:%=$(VENV)/.%-installed)

.PHONY: build extension emulator demo test test-all test-frameworks benchmarks docs lint format \
  sanitize wheel wheel-windows check-macos test-windows \
  cross-compile gpu-check gpu-papers rehearse launches clean

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# Compiling every installed module would take longer than installing it.
$(VENV)/.%-installed: $(wildcard requirements/*.txt) | $(VENV)/pyvenv.cfg
	flock $(VENV) env $(PIP) install --no-compile -r requirements/$*.txt
	touch $@

build: $(call needs,build) extension

extension: $(call needs,extension)
	$(PIP) install --no-build-isolation --no-deps --editable . -C build-dir=build/dev \
	  -C cmake.define.REGDEEP_CUDA=$(CUDA) -C cmake.define.REGDEEP_STRICT=$(STRICT) \
	  -C 'cmake.define.REGDEEP_CUDA_ARCHITECTURES=$(CUDA_ARCH)'

# The extension needs no torch to compile, so it does that while pip installs.
demo: $(call needs,extension)
	$(MAKE) --jobs=2 --no-print-directory extension $(call needs,demo)
	$(IN_VENV) python -m examples.demo $(ARGS)

# The tests would build it themselves, but this can run while pip installs.
emulator:
	$(PYTHON) -m tests.emulator.library

test: $(call needs,test) build emulator
	$(PYTEST) $(ARGS)

test-all: $(call needs,test) build emulator
	$(PYTEST) --all $(ARGS)

test-frameworks: $(call needs,test) build
	$(PIP) install -r requirements/test.txt lightning
	$(IN_VENV) python -m pytest --all tests/optim/test_frameworks.py

sanitize: ARGS ?= --hypothesis-profile=long
sanitize: $(call needs,test)
	$(IN_VENV) python -m tools.sanitize $(ARGS)

wheel: $(call needs,wheel)
	$(IN_VENV) python -m build --no-isolation --outdir build/unrepaired \
	  -C cmake.define.REGDEEP_CUDA=ON -C cmake.define.REGDEEP_CUDA_ARCHITECTURES=release
	$(IN_VENV) auditwheel repair --wheel-dir dist build/unrepaired/*.whl
	mv build/unrepaired/*.tar.gz dist/
	rm -r build/unrepaired

wheel-windows check-macos: $(call needs,cross)
	$(IN_VENV) python -m tools.cross $@

test-windows: wheel-windows
	$(IN_VENV) python -m tools.wine $(ARGS)

# Compiles for both without optimising or linking, which takes a fraction of the time.
cross-compile: $(call needs,cross)
	$(IN_VENV) python -m tools.cross compile

benchmarks: $(call needs,benchmarks) build
	$(IN_VENV) python -m benchmarks $(ARGS)

docs: $(call needs,docs)
	$(IN_VENV) mkdocs build --strict

lint: $(call needs,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(call needs,lint)
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# Uses the torch and the build tools that $(PYTHON) already has, and no network.
ifneq ($(findstring --rehearse,$(ARGS)),)
gpu-check: rehearse
else
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)
endif

# Uses the build that gpu-check left. Repeat it until it succeeds: each call stops within ten minutes.
gpu-papers: ANYWHERE = $(if $(findstring /,$(PYTHON)),$(abspath $(PYTHON)),$(PYTHON))
gpu-papers: ARGS ?= decay stagewise multiscale resnet dictionary
gpu-papers:
	cd build/gpu-check && PYTHONPATH=site $(ANYWHERE) -m benchmarks.papers --size=paper --device=cuda \
	  --seconds=560 --data='$(abspath $(or $(DATA),$(error Set DATA to the folder of images)))' \
	  --out='$(abspath out/papers)' $(ARGS)

# The GPU check on the emulator. The time allows for tests that share its cores.
rehearse: $(call needs,test) build emulator
	$(IN_VENV) python -m tools.gpu_check --rehearse --seconds=1500 $(ARGS)

launches: $(call needs,test) build emulator
	$(IN_VENV) python -m tools.launches $(ARGS)
	$(IN_VENV) python -m tools.instructions

clean:
	rm -rf build dist out
