SHELL := bash
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-slow test-pytorch test-exported exports decoders lint benchmark install-check dev-libraries arm-python gpu-check gpu-test gpu-sanitize gpu-benchmark clean

demo: $(READY)
	$(BIN)/python -m examples.demo

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -rfEs

test-slow: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -rfEs -m slow

test-exported: $(READY) exports decoders
	$(BIN)/python -m pytest -q -rfEs -m exported

test-pytorch: build/pytorch/.ready
	build/pytorch/bin/python -m pytest -q -n 2 --dist worksteal -rfEs tests/pytorch

# PyTorch pins NVIDIA's libraries, so it gets an environment of its own.
build/pytorch/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 --editable '.[pytorch,onnxruntime]' pytest pytest-xdist
	touch $@

# Writes the transformers and recurrent networks. The frameworks, about 7 GB, get environments of their own.
exports: build/models/distilgpt2-dynamo.onnx build/models/keras_transformer.onnx

build/models/distilgpt2-dynamo.onnx: | build/pytorch/.ready
	build/pytorch/bin/python -m pip install --quiet transformers
	build/pytorch/bin/python -m benchmarks.export {vit,distilbert,whisper_encoder,lstm,distilgpt2}-{torchscript,dynamo}

build/models/keras_transformer.onnx:
	$(PYTHON) -m venv build/keras
	build/keras/bin/python -m pip install --quiet tensorflow-cpu tf2onnx keras
	build/keras/bin/python -m benchmarks.export keras_lstm keras_transformer

# Writes SmolLM2 in the forms that users have it, and two other decoders.
decoders: build/models/whisper_decoder-pytorch/model.onnx

build/models/whisper_decoder-pytorch/model.onnx: | build/pytorch/.ready
	build/pytorch/bin/python -m pip install --quiet transformers onnxruntime-genai
	build/pytorch/bin/python -m benchmarks.export_decoders

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/python -m benchmarks

install-check: $(READY) build/pytorch/.ready
	bash .ci/install-check $(BIN)/python build/pytorch/bin/python

# NVIDIA's libraries and oneDNN, about 2 GB. Without them the tests that need them skip.
dev-libraries: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[dev-libraries]'

# Debian's Python for AArch64, about 300 MB. Without it and qemu-user the tests that need them skip.
arm-python: build/aarch64/.ready

build/aarch64/.ready: | $(READY)
	bash .ci/arm-python $(BIN)/python $(@D)

# This uses $(PYTHON) as it is, and no network. It needs relaxvm's extra cuda12 or cuda13, pytest, onnxruntime and torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

gpu-test:
	$(PYTHON) -m benchmarks.gpu_check doctor vm kernels operators others

gpu-sanitize:
	$(PYTHON) -m benchmarks.gpu_check memcheck racecheck synccheck initcheck

gpu-benchmark:
	$(PYTHON) -m benchmarks.gpu

clean:
	rm -rf $(VENV) build dist *.egg-info

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
