PYTHON ?= python3
BIN := .venv/bin
# Only the modules that get imported are compiled, and they must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test generate lint gpu gpu-tests gpu-training-tests

demo: .venv/installed
	$(BIN)/tulkur build demo/build.toml

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Each part prints as it goes, and can be run alone: make gpu-decoding.
gpu: gpu-tests gpu-training-tests gpu-decoding gpu-half gpu-train_base gpu-train_tiny gpu-multi30k \
	gpu-train_big gpu-decoding_nllb

gpu-tests: .venv/installed
	TULKUR_TEST_GPU=1 $(BIN)/pytest --verbose --numprocesses 4 tests/gpu --ignore tests/gpu/test_training.py

gpu-training-tests: .venv/installed
	TULKUR_TEST_GPU=1 $(BIN)/pytest --verbose --numprocesses 4 tests/gpu/test_training.py

gpu-%: .venv/installed
	mkdir -p build/gpu
	WORK=build/gpu $(BIN)/python benchmarks/gpu.py $*

generate: .venv/installed
	$(BIN)/python scripts/generate_options.py
	$(BIN)/python scripts/generate_reference.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[aspell,dev,server,tensorboard]'
	touch $@
