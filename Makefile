PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile
PYTEST := $(BIN)/pytest $(PARALLEL)
RUN := outputs/$(shell date +%Y-%m-%d/%H-%M-%S)

.PHONY: train test test-slow test-torch test-triton lint bench peers

# Train a small Reformer on the built-in corpus, print a sample, and evaluate. ARGS adds overrides.
train: $(VENV)/.base
	$(BIN)/python -m revformer.train hydra.run.dir=$(RUN) $(ARGS)
	$(BIN)/python -m revformer.evaluate $(RUN)

test: $(VENV)/.with-test
	$(PYTEST) -m "not slow" $(ARGS)

# Third-party wrappers, torch.compile, launchers, fresh installs, and the longer runs.
test-slow: $(VENV)/.with-test $(VENV)/.with-wrappers
	$(PYTEST) -m slow $(ARGS)

# The tests on another torch, in a venv of its own, as in `make test-torch TORCH=torch==2.10.0`.
test-torch: $(VENV)/.with-uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/other
	$(BIN)/uv pip install --quiet --python $(VENV)/other "$(TORCH)" --editable ".[test]"
	$(VENV)/other/bin/pytest $(PARALLEL) -m "not slow" $(ARGS)

# The GPU kernels in Triton's interpreter. Triton stays out of the venv, where others would find it.
test-triton: $(VENV)/.with-test
	test -d $(VENV)/triton || $(BIN)/pip install --quiet --no-deps --target $(VENV)/triton "triton>=3.7"
	TRITON_INTERPRET=1 PYTHONPATH=$(VENV)/triton $(BIN)/pytest tests/kernels/test_gpu.py -m "not cuda" $(ARGS)

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# With AGAINST=COMMIT, the engine's figures are compared with that commit's.
bench: peers
	$(BIN)/python benchmarks/engine.py $(AGAINST:%=--against %)
	$(BIN)/python benchmarks/speed.py $(ARGS)

# What the comparisons in benchmarks/ need. MemCNN's own requirements would replace torch.
peers: $(VENV)/.with-peers $(VENV)/.with-plot
	$(BIN)/pip install --quiet --no-deps memcnn==1.5.2 gradcache==0.0.1

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" --editable .
	touch $@

$(VENV)/.with-uv:
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
