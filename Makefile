# Every target makes .venv on first use. To use an environment that you already have:
#   make run PYTHON=python

VENV := .venv
PYTHON ?= $(VENV)/bin/python
ENVIRONMENT := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/.installed)
NOTES := $(wildcard [0-9][0-9]-*)

# The notes' scripts find the package in this checkout, installed or not.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: run test bench ladder figures style quality update

run: $(ENVIRONMENT)  ## run a fused GEMM, check it, and time it beside cuBLAS
	$(PYTHON) -m cutegemm demo

test: $(ENVIRONMENT)  ## ARGS go to pytest
	$(PYTHON) -m pytest $(ARGS)

bench: $(ENVIRONMENT)  ## ARGS go to `cutegemm bench`
	$(PYTHON) -m cutegemm bench $(ARGS)

ladder: $(ENVIRONMENT)  ## time every step of the notes, and draw the chart
	$(PYTHON) -m cutegemm.lab.ladder $(ARGS)

figures: $(ENVIRONMENT)  ## draw the notes' figures from their kernels
	$(PYTHON) -m cutegemm.lab.figures $(ARGS)

style: $(ENVIRONMENT)  ## reformat
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format

quality: $(ENVIRONMENT)  ## lint and check types; the notes one by one, as their file names repeat
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	set -e; for source in cutegemm $(NOTES) $(wildcard examples); do $(PYTHON) -m mypy $$source; done

update:  ## check out cutlass/, whose headers the notes then prefer to the wheel's
	git submodule update --init --checkout --depth 1 cutlass

# The tested torch. PyPI's build of it brings CUDA 13 with it.
$(VENV)/.installed: pyproject.toml
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --editable ".[dev]" "torch==2.13.0"
	touch $@
