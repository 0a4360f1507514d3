# Every target sets up what it needs in .venv, at the versions in constraints.txt.

PYTHON ?= python3
VENV := .venv
RUN := $(VENV)/bin/python -m
INSTALL := $(RUN) pip install --quiet --constraint constraints.txt
PYTEST := $(RUN) pytest --numprocesses $(or $(WORKERS),2) --dist worksteal
# An NVIDIA card is driven through cuda-bindings, an AMD card through hip-python.
DRIVERS := $(if $(shell command -v nvidia-smi),nvidia,$(if $(wildcard /dev/kfd),amd))

.PHONY: demo test test-all test-distributed test-executor test-inductor test-opencl test-ocloc test-libraries test-types test-windows lint fuzz replay bench bench-field bench-static clean

demo: $(VENV)/.installed
	$(VENV)/bin/python tutorials/demo.py

test: lint
	$(PYTEST) $(ARGS)

test-all: lint
	$(PYTEST) --tw-targets=all --slow $(ARGS)

# Models under torch.compile(backend="tilewright"). It downloads GPT-2 (550 MB), and AOTInductor needs g++.
test-inductor: $(VENV)/.installed-dev
	$(PYTEST) --slow tests/inductor $(ARGS)

# Executes NVIDIA's PTX and AMD's assembly: ours, and Triton's, which calibrates the executors. Triton takes 1 GB.
TRITON := build/triton
test-executor: $(VENV)/.installed-dev $(TRITON)/.installed
	TRITON_SITE_PACKAGES=$(abspath $(TRITON)) $(PYTEST) --slow tests/executor $(ARGS)

$(TRITON)/.installed: | $(VENV)/bin/python
	rm -rf $(TRITON)
	$(INSTALL) --no-deps --target $(TRITON) triton==3.9.0
	touch $@

# Intel's OpenCL runtime for CPUs (1.8 GB) executes the SPIR-V, through our launcher. It needs Debian's spirv-tools.
# A failed assertion ends the process there, so that test is left out.
OPENCL := build/opencl
test-opencl: $(VENV)/.installed-dev $(OPENCL)/lib/libintelocl.so
	OCL_ICD_FILENAMES=$(abspath $(OPENCL))/lib/libintelocl.so PYTHONPATH=$$(echo $(OPENCL)/lib/python*/site-packages) \
	$(PYTEST) -p tests.backends.intel.on_opencl --tw-targets=bmg -k 'bmg and not failed_assertion' \
		$(or $(ARGS),tests/tutorials tests/language $(addprefix tests/backends/intel/test_,products.py driver.py))

$(OPENCL)/lib/libintelocl.so: | $(VENV)/.installed-dev
	$(INSTALL) --prefix $(OPENCL) dpctl==0.22.1 intel-opencl-rt==2026.2.1

# Intel's GPU compiler (73 MB, from Debian unstable) builds the SPIR-V for real chips. It needs apt, but no root.
OCLOC := build/ocloc/ocloc
test-ocloc: $(VENV)/.installed-dev $(OCLOC)
	TILEWRIGHT_TEST_OCLOC=$(abspath $(OCLOC)) $(PYTEST) --slow tests/backends/intel/test_machine_code.py $(ARGS)

$(OCLOC): tests/backends/intel/set_up_ocloc
	$< $(@D)

# What mypy and pyright make of code that uses Tilewright. It needs npm.
PYRIGHT := build/pyright/node_modules/.bin
test-types: $(VENV)/.installed-dev $(PYRIGHT)/pyright
	PATH=$(abspath $(PYRIGHT)):$$PATH $(RUN) pytest --slow tests/tilewright/test_types.py

$(PYRIGHT)/pyright:
	npm install --silent --prefix build/pyright pyright@1.1.414

# vLLM, SGLang, fla and torchao through the alias, with no Triton installed: a download of 300 MB.
LIBRARIES := build/libraries
test-libraries: $(VENV)/.installed-dev $(LIBRARIES)/.installed
	PYTHONPATH=$(abspath $(LIBRARIES)) $(PYTEST) --slow tests/libraries/test_packages.py $(ARGS)

$(LIBRARIES)/.installed: tests/libraries/requirements.txt | $(VENV)/.installed-dev
	rm -rf $(LIBRARIES)
	$(INSTALL) --no-deps --no-compile --target $(LIBRARIES) -r $<
	touch $@

# The operators under tensor parallelism and FSDP2, with gloo.
test-distributed: $(VENV)/.installed-dev
	$(RUN) pytest --slow tests/ops/test_distributed.py $(ARGS)

lint: $(VENV)/.installed-dev
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

fuzz: $(VENV)/.installed-dev
	$(PYTEST) --slow tests/fuzz $(ARGS)

replay: $(VENV)/.installed-dev
	$(RUN) tests.corpus replay $(ARGS)

# Windows' own Python and PyTorch (1.8 GB) under Wine. It needs micromamba.
test-windows: build/windows/.installed
	tests/windows/run $(ARGS)

build/windows/.installed: tests/windows/set_up constraints.txt | $(VENV)/bin/python
	tests/windows/set_up $(@D) $(VENV)/bin/python
	touch $@

bench: $(VENV)/.installed-dev
	$(RUN) benchmarks.cpu
	$(RUN) benchmarks.latency
	$(RUN) benchmarks.simulator
	$(RUN) benchmarks.compiled_models
ifeq ($(DRIVERS),nvidia)
	mkdir -p build
	$(RUN) benchmarks.gpu --json build/performance.json
	$(RUN) benchmarks.chart build/performance.json build/performance.svg
	$(RUN) benchmarks.streams
	$(RUN) benchmarks.liger
	$(RUN) benchmarks.training
	$(RUN) benchmarks.compiled_models --device cuda
	$(RUN) benchmarks.operators
endif

# Other people's kernels, against Triton, which PyTorch's CUDA build brings. With no card it only records their launches.
FIELD := build/field
bench-field: $(VENV)/.installed-dev $(FIELD)/libraries
	PYTHONPATH=$(FIELD)/libraries $(RUN) benchmarks.field $(ARGS)

$(FIELD)/libraries: benchmarks/field/requirements.txt $(wildcard benchmarks/field/libraries/*.py) | $(VENV)/.installed-dev
	MAMBA_SKIP_CUDA_BUILD=TRUE $(RUN) pip download --quiet --no-deps --no-build-isolation --dest $(FIELD)/archives -r $<
	rm -rf $@
	$(RUN) benchmarks.field.unpack $(FIELD)/archives $@

# Machine code beside Triton's, for cards that need not be there.
bench-static: $(VENV)/.installed-dev $(TRITON)/.installed
	$(RUN) benchmarks.static --triton $(TRITON) $(ARGS)

clean:
	rm -rf $(VENV) build *.egg-info .mypy_cache .pytest_cache .ruff_cache

# An environment that is too old or half made must not stay, or the next run would take it up.
$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: name one, as in make demo PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(INSTALL) --editable '.$(if $(DRIVERS),[$(DRIVERS)])'
	touch $@

# Liger-Kernel runs through the alias, so it does without the Triton that it asks for.
$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps liger-kernel
	touch $@
