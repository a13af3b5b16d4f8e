# Each target builds what it needs in .venv. CUDA=1 installs MXNet's CUDA build instead.
FRAMEWORK := $(if $(filter 1,$(CUDA)),mxnet-cu112,mxnet)
VENV := .venv
BIN := $(VENV)/bin
RUNS := $(VENV)/.has-$(FRAMEWORK)
CHECKS := $(VENV)/.has-checks
EVERYTHING := $(VENV)/.has-everything

.PHONY: lab check test test-standin test-standin-mxnet test-cuda test-cuda-torch test-cuda-mxnet
.PHONY: mxnet-cuda lint notebooks data benchmarks

# The zoo's saved graphs need no framework, so MXNet's CPU build may fail to install.
lab: | $(BIN)/pip
	$(MAKE) $(RUNS) $(if $(filter 1,$(CUDA)),,|| $(MAKE) $(VENV)/.has-no-framework)
	$(BIN)/memviz lab $(LAB_ARGS)

check: lint
	$(BIN)/pytest -n 2 --dist loadgroup --quick -m "not slow"

test: $(EVERYTHING) lint
	sh tools/get-browser.sh $(BIN)
	$(BIN)/python -m compileall -q memviz tests  # for the children, where Python writes no bytecode
	$(BIN)/pytest -n 2 --dist loadgroup
	$(MAKE) -j 2 -O test-standin

# PyTorch's CUDA tests without a GPU, on the stand-in for each of these cards.
# Those that go alike on any card run on the first alone.
test-standin: $(addprefix test-standin-,H100 T4 A100-80GB 4090)

test-standin-%: $(EVERYTHING)
	$(BIN)/python -m memviz.frameworks.standin $* $(BIN)/pytest \
		-m "cuda$(if $(filter H100,$*),, and not any_card)" tests/test_torch_*.py

# MXNet's CUDA build takes 3 GB, so `make test` leaves this out.
test-standin-mxnet: mxnet-cuda
	.venv-cuda/bin/python -m memviz.frameworks.standin T4 \
		.venv-cuda/bin/pytest -m cuda tests/test_mxnet_cuda.py

test-cuda: test-cuda-torch test-cuda-mxnet

test-cuda-torch: $(EVERYTHING)
	$(BIN)/pytest -m cuda tests/test_torch_*.py

test-cuda-mxnet: mxnet-cuda
	.venv-cuda/bin/pytest -m cuda tests/test_mxnet_*.py

# In an environment of its own: the two frameworks' CUDA libraries overwrite each other.
mxnet-cuda:
	$(MAKE) CUDA=1 VENV=.venv-cuda .venv-cuda/.has-mxnet-cu112 .venv-cuda/.has-checks

lint: $(CHECKS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

notebooks: $(EVERYTHING)
	$(BIN)/python tools/run_notebooks.py

data: $(EVERYTHING)
	$(BIN)/python -m memviz.zoo
	$(BIN)/python tools/record_example.py

benchmarks: $(EVERYTHING)
	sh tools/get-browser.sh $(BIN)
	for name in start speed plans bounds explorer notebooks training gluon \
			torch_tracing torch_hooks torch_accuracy torch_cards \
			torch_recorded torch_timings torch_peers torch_scripts torch_architectures; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

$(BIN)/pip:
	sh tools/make-venv.sh $(VENV)

# The two builds of MXNet share one folder, so the other goes first.
$(VENV)/.has-mxnet $(VENV)/.has-mxnet-cu112: pyproject.toml | $(BIN)/pip
	test -e $@ || { rm -f $(VENV)/.has-mxnet*; $(BIN)/pip uninstall -qqy mxnet mxnet-cu112; }
	$(BIN)/pip install -q -e ".[$(FRAMEWORK)]"
	$(BIN)/python tools/link_cuda_libraries.py
	touch $@

$(VENV)/.has-no-framework: pyproject.toml | $(BIN)/pip
	@echo "Going on without MXNet. Cells that need it will say so."
	$(BIN)/pip install -q -e .
	touch $@

# With MXNet's NumPy, so that the types are checked alike whether or not MXNet is there.
$(CHECKS): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]" "numpy==1.23.5"
	touch $@

# TensorFlow 2.17 is the last that runs on MXNet's NumPy. tf-keras would bring its GPU build too.
$(EVERYTHING): pyproject.toml $(RUNS) $(CHECKS)
	$(BIN)/pip install -q -e ".[$(FRAMEWORK),torch,paddle,tensorflow,models]" "tensorflow-cpu==2.17.*"
	$(BIN)/pip install -q --no-deps "tf-keras==2.17.*"
	touch $@
