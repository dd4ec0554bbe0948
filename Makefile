# Each target builds its own virtual environment in .venv, with uv, which also obtains the Python.
# The tools run on the version in .python-version, the newest on which distrax installs.
PYTHON_VERSION ?= $(shell cat .python-version)
LATEST_PYTHON_VERSION = 3.15

UV = .venv/uv/bin/uv
VENVS = .venv/$(PYTHON_VERSION)
LATEST_VENVS = .venv/$(LATEST_PYTHON_VERSION)

.PHONY: demo test test-thorough lint bench bench-divergences docs notebooks wheel
.PRECIOUS: .venv/%/ready

demo: $(LATEST_VENVS)/demo/ready
	$(LATEST_VENVS)/demo/bin/python -m infogeo_jax

test: SELECT = not thorough
test-thorough: SELECT = thorough
test test-thorough: $(VENVS)/test/ready
	$(VENVS)/test/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m "$(SELECT)" $(ARGS)

lint: $(VENVS)/lint/ready
	$(VENVS)/lint/bin/ruff check .
	$(VENVS)/lint/bin/ruff format --check .
	$(VENVS)/lint/bin/mypy
	$(VENVS)/lint/bin/lint-imports --no-cache --no-logo

docs: $(VENVS)/docs/ready
	$(VENVS)/docs/bin/sphinx-build -q -W docs build/manual

# With ARGS=--inplace, this also stores their output.
notebooks: $(VENVS)/notebooks/ready
	$(VENVS)/notebooks/bin/jupyter-execute $(ARGS) notebooks/*.ipynb

# The demo, from a built wheel, in a clean environment and with the checkout off the path.
wheel: $(UV)
	$(UV) venv -q --clear --python $(LATEST_PYTHON_VERSION) $(LATEST_VENVS)/wheel
	$(UV) build -q --clear --python $(LATEST_VENVS)/wheel --out-dir dist
	$(UV) pip install -q --python $(LATEST_VENVS)/wheel dist/*.whl
	$(LATEST_VENVS)/wheel/bin/python -I -m infogeo_jax

bench: $(VENVS)/bench/ready
	$(VENVS)/bench/bin/python -m benchmarks $(ARGS)

bench-divergences: $(VENVS)/bench/ready
	$(VENVS)/bench/bin/python -m benchmarks.divergences $(ARGS)

# The stem is VERSION/EXTRA. The demo needs no extra.
.venv/%/ready: pyproject.toml | $(UV)
	$(UV) venv -q --clear --python $(*D) $(@D)
	$(UV) pip install -q --python $(@D) -e '.$(if $(filter demo,$(*F)),,[$(*F)])'
	touch $@

# Outside the checkout, because pyenv would refuse to run `python3` without the pinned version.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.venv/uv"
	.venv/uv/bin/python -m pip install -q uv
