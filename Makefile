# Each target builds what it needs in .venv. CUDA=1 installs MXNet's CUDA build instead.
FRAMEWORK := $(if $(filter 1,$(CUDA)),mxnet-cu112,mxnet)
BIN := .venv/bin
RUNS := .venv/.has-$(FRAMEWORK)
CHECKS := .venv/.has-checks

.PHONY: lab test test-cuda lint notebooks data benchmarks

lab: $(RUNS)
	$(BIN)/memviz lab --folder notebooks $(LAB_ARGS)

test: lint
	sh tools/get-browser.sh $(BIN)
	$(BIN)/pytest -n 2 --dist loadgroup

test-cuda:
	$(MAKE) CUDA=1 .venv/.has-mxnet-cu112 $(CHECKS)
	$(BIN)/pytest -m cuda

lint: $(RUNS) $(CHECKS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

notebooks: $(RUNS) $(CHECKS)
	$(BIN)/python tools/run_notebooks.py

data: $(RUNS)
	$(BIN)/python -m memviz.zoo

benchmarks: $(RUNS) $(CHECKS)
	sh tools/get-browser.sh $(BIN)
	for name in speed plans explorer training gluon; do $(BIN)/python -m benchmarks.$$name || exit; done

$(BIN)/pip:
	sh tools/make-venv.sh

# The two builds of MXNet share one folder, so the other goes first.
.venv/.has-mxnet .venv/.has-mxnet-cu112: pyproject.toml | $(BIN)/pip
	test -e $@ || { rm -f .venv/.has-mxnet*; $(BIN)/pip uninstall -qqy mxnet mxnet-cu112; }
	$(BIN)/pip install -q -e ".[$(FRAMEWORK)]"
	$(BIN)/python tools/link_cuda_libraries.py
	touch $@

$(CHECKS): pyproject.toml | $(RUNS)
	$(BIN)/pip install -q -e ".[$(FRAMEWORK),dev]"
	touch $@
