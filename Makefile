PYTHON ?= python3
DEFAULT_TORCH := 2.13.0
TORCH ?= $(DEFAULT_TORCH)
VENV := .venv$(if $(filter $(DEFAULT_TORCH),$(TORCH)),,-torch-$(TORCH))
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo quick test slow runtimes properties vision lowest lint bench architectures clean

demo: $(READY)
	$(BIN)/python scripts/demo.py build/demo

test: lint
	$(BIN)/pytest -q -n 2

# The linters, and the tests of what every job goes through.
QUICK := tests/base tests/recipe tests/verify/test_compare.py tests/verify/test_verifier.py tests/verify/probes \
	tests/jobs/checks/test_running.py tests/jobs/test_freeze.py tests/passes/test_pipeline.py \
	tests/formats/onnx/checking tests/formats/onnx/translating/test_faithful.py
quick: lint
	$(BIN)/pytest -q -n 2 $(QUICK)

# The tests that `make test` has no time for.
slow: $(READY)
	$(BIN)/pytest -q -n 2 -m slow

# The tests in OpenVINO, OpenCV, tract and onnxruntime-web. They need node. OpenVINO's only other dependency is telemetry.
runtimes: $(READY)
	$(BIN)/pip install --quiet --no-deps openvino opencv-python-headless tract
	npm install --silent --ignore-scripts --prefix $(VENV) onnxruntime-web
	NODE_PATH=$(abspath $(VENV))/node_modules $(BIN)/pytest -q -m runtimes tests/runtimes

# The long run of the ONNX property test.
MODELS ?= 5000
properties: $(READY)
	$(BIN)/pytest -q -n 2 tests/formats/onnx/test_random_models.py --models $(MODELS)

# torchvision needs the torch that it was built for, so its tests have an environment of their own.
vision:
	$(MAKE) TORCH=2.14.1 .venv-torch-2.14.1/.ready
	.venv-torch-2.14.1/bin/pip install --quiet torchvision==0.29.1
	.venv-torch-2.14.1/bin/python -c 'import torchvision'
	.venv-torch-2.14.1/bin/pytest -q -n 2 tests/formats/onnx/operators/test_torchvision.py

# The oldest release of each dependency that pyproject.toml allows. `make test TORCH=2.11.0` tests the oldest torch.
lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet uv torch==$(TORCH)
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable '.[cpu]'
	.venv-lowest/bin/pip install --quiet hypothesis jsonschema pytest pytest-xdist
	.venv-lowest/bin/pytest -q -n 2 --ignore tests/formats/python/hub/test_sources.py --ignore tests/test_docs.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
# Type stubs differ between torch releases, so types are checked against one.
ifeq ($(TORCH),$(DEFAULT_TORCH))
	$(BIN)/mypy
endif

# BENCH takes the script's arguments, as in `make bench BENCH=startup`.
bench: $(READY)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python scripts/bench.py $(BENCH)

# A tiny model of each architecture of transformers. ARCHITECTURES takes the script's arguments, as in `--again 'qwen*'`.
# Many image processors need torchvision, some towers timm, and one model scipy.
architectures:
	$(MAKE) TORCH=2.14.1 .venv-torch-2.14.1/.ready
	.venv-torch-2.14.1/bin/pip install --quiet torchvision==0.29.1 timm scipy
	.venv-torch-2.14.1/bin/python scripts/architectures.py --page docs/architectures.md $(ARCHITECTURES)

# torch goes in first and pinned, so that resolving the rest does not pick another release.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

clean:
	rm -rf .venv .venv-lowest .venv-torch-* build dist
