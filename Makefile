PYTHON ?= python3
VENV := .venv
CONSTRAINTS := constraints.txt
EXTRAS := slim,examples,mlflow,dev,connect
ROUNDS := 3
BIN := $(VENV)/bin
# scripts/ensure-java may have put a JDK inside the environment.
WITH_JAVA = if [ -d $(VENV)/jdk/lib/jvm ]; then export JAVA_HOME="$(CURDIR)/$(VENV)/jdk/lib/jvm"; fi;

export SPARK_LOCAL_IP ?= 127.0.0.1

.PHONY: setup demo check test test-spark-and-hub test-spark test-plain test-hub test-cluster test-hadoop test-oldest bench constraints

setup: $(VENV)/installed
	@$(WITH_JAVA) scripts/ensure-java $(VENV)/jdk \
		$$($(BIN)/python -c 'from importlib.metadata import version; print(version("pyspark"))')

demo: setup
	@$(WITH_JAVA) $(BIN)/python examples/lenet/train.py

check: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# CI runs this. The tests with Spark leave part of a core idle, so the linters and the other tests
# run beside them.
test: setup
	@$(MAKE) --no-print-directory --jobs=2 test-spark-and-hub check test-plain

test-spark-and-hub: test-spark $(VENV)/hub
	@$(MAKE) --no-print-directory test-hub

test-spark: setup
	@$(WITH_JAVA) $(BIN)/pytest -m 'not cluster and not plain and not keras_hub'

test-plain: setup $(VENV)/s3/bin/weed
	nice $(BIN)/pytest -m 'not cluster and plain and not keras_hub' --quiet -p no:cacheprovider

test-hub: setup $(VENV)/hub
	@$(WITH_JAVA) PYTHONPATH=$(CURDIR)/$(VENV)/hub $(BIN)/pytest -m keras_hub \
		tests/frontends/keras/test_keras_hub.py tests/examples/test_fine_tuning.py

# Too slow for CI, and partly root-only: a cut link, a 2.5 GB model, data larger than memory, installing.
test-cluster: setup $(VENV)/s3/bin/weed $(VENV)/kubernetes/bin/kube-apiserver
	@$(WITH_JAVA) $(BIN)/pytest -m cluster

# A real YARN, HDFS and S3, on a network of their own. Packing the environment needs the real one.
test-hadoop: setup $(VENV)/s3/bin/weed build/hadoop/jars
	$(BIN)/python -m tests.hadoop.recipes
	@$(WITH_JAVA) scripts/isolated $(BIN)/pytest tests/hadoop

# The Spark Connect client needs a newer protobuf than the oldest TensorFlow allows.
test-oldest:
	$(MAKE) --jobs=2 VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt \
		EXTRAS=slim,examples,mlflow,dev test-plain test-spark

# HOROVOD=DIR adds Horovod from that environment; docs/performance.md says how to make one.
bench: setup
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[bench]'
	@$(WITH_JAVA) $(BIN)/python benchmarks/whole_jobs.py --rounds $(ROUNDS)
	@$(WITH_JAVA) $(BIN)/python benchmarks/compare.py --rounds $(ROUNDS) $(if $(HOROVOD),--horovod $(HOROVOD))
	@$(WITH_JAVA) $(BIN)/python benchmarks/losses.py --rounds $(ROUNDS)
	@$(WITH_JAVA) $(BIN)/python benchmarks/callbacks.py --rounds $(ROUNDS)
	@$(WITH_JAVA) $(BIN)/python benchmarks/resizing.py --rounds $(ROUNDS)
	@$(WITH_JAVA) $(BIN)/python benchmarks/sparse_models.py --rounds $(ROUNDS)
	@$(WITH_JAVA) $(BIN)/python benchmarks/shared_cores.py --rounds $(ROUNDS)
	@$(WITH_JAVA) $(BIN)/python benchmarks/scaling.py
	@$(WITH_JAVA) $(BIN)/python benchmarks/data_sources.py --rounds $(ROUNDS)
	@$(WITH_JAVA) $(BIN)/python benchmarks/input_pipelines.py --rounds $(ROUNDS)
	$(BIN)/python benchmarks/shape_lint.py
	@$(WITH_JAVA) $(BIN)/python benchmarks/slow_link.py --rounds $(ROUNDS)
	@$(WITH_JAVA) $(BIN)/python benchmarks/link_traffic.py
	$(BIN)/python benchmarks/projection.py

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(MAKE) VENV=build/newest CONSTRAINTS=/dev/null build/newest/installed
	sed -i '2,$$d' constraints.txt
	build/newest/bin/pip freeze --exclude-editable >> constraints.txt
	rm -rf build/newest

# SeaweedFS, the tests' S3 server.
$(VENV)/s3/bin/weed: | $(VENV)/installed
	scripts/conda-create $(VENV)/s3 seaweedfs=4.18

$(VENV)/kubernetes/bin/kube-apiserver: | $(VENV)/installed
	scripts/conda-create $(VENV)/kubernetes etcd kubernetes-server=1.34

# PySpark has the excluded jars.
build/hadoop/jars: tests/hadoop/pom.xml
	rm -rf $@
	mvn --batch-mode --quiet --file $< dependency:copy-dependencies -DoutputDirectory=$(CURDIR)/$@ \
		-DexcludeArtifactIds=hadoop-client-api,hadoop-client-runtime,slf4j-api,snappy-java,commons-logging,jsr305

$(VENV)/hub: requirements-hub.txt | $(VENV)/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement $<

$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tfspark needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint $(CONSTRAINTS) --editable '.[$(EXTRAS)]'
# pip would compile on one core, and not tfspark itself. Some packages hold files that cannot compile.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib tfspark || true
	@touch $@
