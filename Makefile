PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# scripts/ensure-java may have put a JDK inside the environment.
WITH_JAVA = if [ -d $(VENV)/jdk/lib/jvm ]; then export JAVA_HOME="$(CURDIR)/$(VENV)/jdk/lib/jvm"; fi;

export SPARK_LOCAL_IP ?= 127.0.0.1

.PHONY: setup demo check test test-cluster bench

setup: $(VENV)/installed
	@$(WITH_JAVA) scripts/ensure-java $(VENV)/jdk

demo: setup
	@$(WITH_JAVA) $(BIN)/python examples/lenet/train.py

check: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: setup check
	@$(WITH_JAVA) $(BIN)/pytest

# Slow, and partly root-only: several hosts, a 2.5 GB model, data larger than memory.
test-cluster: setup
	@$(WITH_JAVA) $(BIN)/pytest -m cluster

# HOROVOD=DIR adds Horovod from that environment; docs/performance.md says how to make one.
bench: setup
	$(BIN)/pip install --quiet --editable '.[bench]'
	@$(WITH_JAVA) $(BIN)/python benchmarks/compare.py $(if $(HOROVOD),--horovod $(HOROVOD))
	@$(WITH_JAVA) $(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/projection.py

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tfspark needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[slim,examples,dev]'
	@touch $@
