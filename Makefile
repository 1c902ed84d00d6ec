PYTHON ?= python3
# The peers' environment; set it if a peer has no build for the project's Python.
PEER_PYTHON ?= $(PYTHON)
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
# The tests compare with fev, whose own requirements would downgrade `datasets`.
FEV := --no-deps fev

.PHONY: install demo test test-oldest lint wheel-check api-docs bench

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable '.[dev]'
	$(BIN)/python $(PIP) $(FEV)
	touch $@

.venv-peers/.installed: benchmarks/requirements.txt
	$(PEER_PYTHON) -m venv .venv-peers
	.venv-peers/bin/python $(PIP) --requirement benchmarks/requirements.txt
	touch $@

# Leaves demo/forecast.csv, demo/forecast.png and the checkpoint demo/model. METHOD=scaler or winots picks a method.
demo: install
	mkdir -p demo
	$(BIN)/python examples/write_m3.py demo/m3_monthly.csv
	$(BIN)/hf-ts forecast demo/m3_monthly.csv --horizon 18 $(if $(METHOD),--method $(METHOD)) \
		--output demo/forecast.csv --plot demo/forecast.png --save demo/model

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

# The tests on the oldest release of each dependency that pyproject.toml allows.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python $(PIP) --editable '.[dev]' $$(sed -nE 's/^    "([a-z-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
	.venv-oldest/bin/python $(PIP) $(FEV)
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --quiet --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheel-check: install
	bash .ci/check-wheel

# The API reference, in build/api.
api-docs: install
	$(BIN)/pdoc --docformat google --no-show-source --output-directory build/api hf_ts hf_ts.metrics

# ONLY=machine, forecast, scaler, winots, interfaces or gpu runs one part.
bench: install .venv-peers/.installed
	$(BIN)/python benchmarks/run.py $(ONLY)
