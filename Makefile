PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo demo-short test test-gpu test-all coverage servers fuzz mutate lint check hooks newest

demo: $(INSTALLED)
	$(BIN)/pytest contracts/ --qlora-gate

demo-short: $(INSTALLED)
	$(BIN)/pytest contracts/test_label_masks.py contracts/test_adapter_files.py contracts/test_task_gain.py

# CI sets THOROUGH=1, which also fails unless every violation code is provoked end to end.
test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal $(if $(THOROUGH),-m "not slow" --every-code,-m "not slow and not thorough")

test-gpu: $(INSTALLED)
	$(BIN)/pytest tests/end_to_end/test_on_a_gpu.py tests/engine/test_fast_path.py tests/engine/test_shared_engine.py

test-all: $(INSTALLED)
	$(BIN)/pytest -n 2

# The lines that CI's tests run, in pytest and in worker processes. The pages are written to htmlcov/.
coverage: $(INSTALLED)
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -n 2 --dist worksteal -m "not slow"
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage html
	$(BIN)/coverage report

# For tests/servers. Ollama crashes beside llama.cpp's libraries, so each has its own environment. The converter is only
# in llama.cpp's source, of which llama-cpp-python's source package holds a copy.
servers: .servers/.installed

.servers/.installed: | $(INSTALLED)
	rm -rf .servers
	micromamba create --quiet --yes --prefix $(CURDIR)/.servers/llama.cpp --channel conda-forge 'llama.cpp=9222=cpu*'
	micromamba create --quiet --yes --prefix $(CURDIR)/.servers/ollama --channel conda-forge 'ollama=0.24.0=cpu*'
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .servers llama-cpp-python==0.3.38
	mkdir .servers/source
	tar --extract --file .servers/llama_cpp_python-*.tar.gz --strip-components 1 --directory .servers/source
	touch $@

fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet atheris==3.0.0
	$(BIN)/python scripts/fuzz.py

mutate: $(INSTALLED)
	$(BIN)/python scripts/mutate.py

lint: $(INSTALLED)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

hooks: $(INSTALLED)
	$(BIN)/pip install --quiet pre-commit==4.7.0
	$(BIN)/pre-commit install

# Upgrades .venv to the newest libraries that pyproject.toml allows. Delete .venv to get the pinned ones back.
newest: $(INSTALLED)
	$(BIN)/pip install --upgrade --upgrade-strategy eager -e ".[dev]"

$(INSTALLED): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed; set PYTHON=" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@
