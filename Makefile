PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TRITON ?= triton==3.7.1
CONDA_CREATE := micromamba create --yes --quiet --channel conda-forge --prefix
BIN := $(VENV)/bin
WORKERS := --numprocesses auto --maxprocesses 4
PARALLEL := $(WORKERS) --dist loadfile
PYTEST := $(BIN)/pytest $(PARALLEL)
RUN := outputs/$(shell date +%Y-%m-%d/%H-%M-%S)

.PHONY: train test test-slow test-serving test-slurm test-torch test-gpu-offline gpu-check lint docs bench peers unsloth soup

# Train a small Reformer on the built-in corpus, print a sample, and evaluate. ARGS adds overrides.
train: $(VENV)/.base
	$(BIN)/python -m revformer.train hydra.run.dir=$(RUN) $(ARGS)
	$(BIN)/python -m revformer.evaluate $(RUN)

test: $(VENV)/.with-test
	$(PYTEST) -m "not slow" $(ARGS)

# Third-party wrappers, torch.compile, launchers, fresh installs, and the longer runs.
test-slow: $(VENV)/.with-test $(VENV)/.with-wrappers
	$(PYTEST) -m slow $(ARGS)

# A tuned model in llama.cpp and Ollama. Later builds of llama.cpp come without its converter.
test-serving: $(VENV)/.with-test $(VENV)/.with-serving $(VENV)/servers
	SERVERS=$(VENV)/servers $(BIN)/pytest tests/hf/test_serving.py $(ARGS)

# srun, a requeue and the submitit launcher, on a Slurm of one node that the tests start.
test-slurm: $(VENV)/.with-test $(VENV)/slurm
	SLURM_ROOT=$(VENV)/slurm $(BIN)/pytest tests/test_slurm.py $(ARGS)

# The tests on another torch, in a venv of its own, as in `make test-torch TORCH=torch==2.10.0`.
test-torch: $(VENV)/.with-uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/other
	$(BIN)/uv pip install --quiet --python $(VENV)/other "$(TORCH)" --editable ".[test]"
	$(VENV)/other/bin/pytest $(PARALLEL) -m "not slow" $(ARGS)

# All that can be known of the GPU path without a GPU. The kernels' results are checked in Triton's
# interpreter, and then they are compiled, and counted on a fake device.
test-gpu-offline: $(VENV)/.with-test $(VENV)/.with-peers $(VENV)/triton
	PYTHONPATH=$(VENV)/triton TRITON_INTERPRET=1 $(BIN)/pytest $(WORKERS) tests/gpu/test_kernels.py -m "not cuda" $(ARGS)
	PYTHONPATH=$(VENV)/triton $(BIN)/pytest $(WORKERS) tests/gpu/offline $(ARGS)

# The GPU tests, and times beside the peers, in under 10 minutes. Without a GPU, at toy sizes.
gpu-check: $(VENV)/.with-test $(VENV)/.with-peers
	$(BIN)/python benchmarks/gpu_check.py $(CHECK_REPORT:%=--output %) $(ARGS)

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual with its API reference, in build/manual. A broken link is an error. The pages are
# copied beside the files that they link to, so that their links are the same as in the repository.
docs: $(VENV)/.with-docs
	$(BIN)/python docs/reference/write.py
	rm -rf build/pages && mkdir -p build/pages
	cp -R *.md LICENSE docs examples benchmarks build/pages
	$(BIN)/mkdocs build --strict

# With AGAINST=COMMIT, the engine's figures are compared with that commit's.
bench: peers
	$(BIN)/python benchmarks/engine.py $(AGAINST:%=--against %)
	$(BIN)/python benchmarks/speed.py $(ARGS)

# What the comparisons in benchmarks/ need. MemCNN's own requirements would replace torch.
peers: $(VENV)/.with-peers $(VENV)/.with-plot
	$(BIN)/pip install --quiet --no-deps memcnn==1.5.2 gradcache==0.0.1

# In a venv of its own, since it needs older libraries, and without those that only a GPU needs.
unsloth:
	$(PYTHON) -m venv $(VENV)/unsloth
	$(VENV)/unsloth/bin/pip install --quiet "$(TORCH)" transformers==5.17.0 trl==1.15.0 \
		"huggingface_hub<2" "datasets<5" peft accelerate bitsandbytes psutil pillow sentencepiece \
		protobuf tyro rich pydantic structlog nest-asyncio json5 wheel msgspec hf_transfer
	$(VENV)/unsloth/bin/pip install --quiet --no-deps unsloth==2026.10.9 unsloth_zoo==2026.10.9

# Outside the venv, since it needs an older TRL.
soup: $(VENV)/.with-test $(VENV)/.with-wrappers
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/soup soup-cli==0.77.0 "trl<1" plotext

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" --editable .
	touch $@

# Outside the venv, where other libraries would find it.
$(VENV)/triton: | $(VENV)/.base
	$(BIN)/pip install --quiet --no-deps --target $@ $(TRITON)

# Apart, since each would load the other's libraries.
$(VENV)/servers: | $(VENV)/.base
	$(CONDA_CREATE) $(abspath $@)/llama.cpp 'llama.cpp=7700=cpu*'
	$(CONDA_CREATE) $(abspath $@)/ollama 'ollama=0.24.0=cpu*'

# Debian's packages, only unpacked: that needs no root, and starts no service.
$(VENV)/slurm: APT = apt-get -qq -o Dir::State::Lists=$(abspath $@).apt -o Dir::Cache::Archives=$(abspath $@).apt \
	-o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache= -o Debug::NoLocking=1
$(VENV)/slurm: | $(VENV)/.base
	mkdir -p $@.apt/partial
	$(APT) update
	$(APT) install --download-only --reinstall --no-install-recommends \
		slurmd slurmctld slurm-client slurm-wlm-basic-plugins munge
	for package in $@.apt/*.deb; do dpkg-deb --extract $$package $@; done

$(VENV)/.with-uv:
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	touch $@

$(VENV)/.with-%: $(VENV)/.base
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
