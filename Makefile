PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
RUN := outputs/$(shell date +%Y-%m-%d/%H-%M-%S)

.PHONY: train test test-slow test-triton lint bench peers

# Train a small Reformer on the built-in corpus, print a sample, and evaluate. ARGS adds overrides.
train: $(VENV)/.base
	$(BIN)/python -m revformer.train hydra.run.dir=$(RUN) $(ARGS)
	$(BIN)/python -m revformer.evaluate $(RUN)

test: $(VENV)/.with-test
	$(PYTEST) -m "not slow" $(ARGS)

# Third-party wrappers, torch.compile, launchers, fresh installs, and the longer runs on many ranks.
test-slow: $(VENV)/.with-test $(VENV)/.with-wrappers
	$(PYTEST) -m slow $(ARGS)

# The GPU kernels in Triton's interpreter. Triton stays out of the venv, where others would find it.
test-triton: $(VENV)/.with-test
	test -d $(VENV)/triton || $(BIN)/pip install --quiet --no-deps --target $(VENV)/triton "triton>=3.7"
	TRITON_INTERPRET=1 PYTHONPATH=$(VENV)/triton $(BIN)/pytest tests/kernels/test_gpu.py -m "not cuda" $(ARGS)

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: peers
	$(BIN)/python benchmarks/speed.py $(ARGS)

# What the comparisons in benchmarks/ need. MemCNN's own requirements would replace torch.
peers: $(VENV)/.with-peers $(VENV)/.with-plot
	$(BIN)/pip install --quiet --no-deps memcnn==1.5.2 gradcache==0.0.1

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" --editable .
	touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
