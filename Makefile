# Every target makes .venv on first use. To use an environment that you already have:
#   make run PYTHON=python

VENV := .venv
PYTHON ?= $(VENV)/bin/python
ENVIRONMENT := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/.installed)
SITE_TOOLS := build/site-tools
NOTES := $(wildcard [0-9][0-9]-*)

# The notes' scripts find the package in this checkout, installed or not.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: run test test-all bench ladder figures site serve test-site translations style quality update

run: $(ENVIRONMENT)  ## run a fused GEMM, check it, and time it beside cuBLAS
	$(PYTHON) -m cutegemm demo

test test-all: export OMP_NUM_THREADS := 1

test: $(ENVIRONMENT)  ## on every core; ARGS go to pytest
	$(PYTHON) -m pytest --numprocesses auto --dist worksteal $(ARGS)

test-all: $(ENVIRONMENT)  ## also the sweeps, which compile every kernel for every kind of product
	$(PYTHON) -m pytest --numprocesses auto --dist worksteal -m "" $(ARGS)

bench: $(ENVIRONMENT)  ## ARGS go to `cutegemm bench`
	$(PYTHON) -m cutegemm bench $(ARGS)

ladder: $(ENVIRONMENT)  ## time every step of the notes, and draw the chart
	$(PYTHON) -m cutegemm.lab.ladder $(ARGS)

figures: $(ENVIRONMENT)  ## draw the notes' figures from their kernels
	$(PYTHON) -m cutegemm.lab.figures $(ARGS)

site: $(SITE_TOOLS)/.installed  ## build the site into build/site, and check its links; needs npm
	$(SITE_TOOLS)/venv/bin/python -m website.build $(SITE_TOOLS) $(if $(URL),--url "$(URL)")

serve: site  ## show the site on this machine
	python3 -m http.server --bind 127.0.0.1 --directory build/site $(PORT)

test-site: $(ENVIRONMENT) site  ## use the site in chromium, which must be on PATH
	$(PYTHON) -m pytest tests/website/in_browser.py $(ARGS)

translations:  ## name each translation whose English has changed
	python3 -m website.translations

style: $(ENVIRONMENT)  ## reformat
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format

quality: $(ENVIRONMENT)  ## lint and check types; the notes one by one, as their file names repeat
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -c "import sys, importlinter.cli; sys.exit(importlinter.cli.lint_imports(no_cache=True))"
	set -e; for source in cutegemm website $(NOTES) $(wildcard examples); do $(PYTHON) -m mypy $$source; done

update:  ## check out cutlass/, whose headers the notes then prefer to the wheel's
	git submodule update --init --checkout --depth 1 cutlass

# The versions on which the figures were measured. PyPI's torch brings CUDA 13 with it.
$(VENV)/.installed: pyproject.toml
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --editable ".[dev]" "torch==2.13.0" "nvidia-cutlass-dsl==4.8.1"
	touch $@

# The site needs no torch, so it has an environment of its own. The layout page runs the calculator
# in Pyodide, with wheels for Pyodide's Python and platform: change those versions together.
$(SITE_TOOLS)/.installed: Makefile
	rm -rf $(SITE_TOOLS)
	python3 -m venv $(SITE_TOOLS)/venv
	$(SITE_TOOLS)/venv/bin/python -m pip install --quiet "zensical==0.1.6"
	npm install --silent --ignore-scripts --prefix $(SITE_TOOLS) "pyodide@314.0.8"
	$(SITE_TOOLS)/venv/bin/python -m pip download --quiet --no-deps --dest $(SITE_TOOLS) \
		--python-version 3.14 --platform pyemscripten_2026_0_wasm32 "numpy==2.6.0" "rich==15.0.0"
	touch $@
