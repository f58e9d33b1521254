import ast
import sys

import tfspark
from tests.harness import ROOT, run


def test_importing_it_loads_neither_tensorflow_nor_spark(tmp_path):
    script = "import sys, tfspark; print({'tensorflow', 'pyspark'} & set(sys.modules))"
    assert run([sys.executable, "-c", script], tmp_path).stdout == "set()\n"


def test_sparks_python_workers_do_not_load_tensorflow(tmp_path):
    names = "supervisor cached_split scoring.udf scoring.batch_predictor sources.schema_scan"
    names += " sources.rdd_readers sources.tfrecord_format sources.frame_segments"
    modules = ", ".join(f"tfspark.spark.{name}" for name in names.split())
    modules += ", tfspark.adapt.moments, tfspark.adapt.quantiles, tfspark.adapt.token_counts"
    modules += ", tfspark.graph.maps.runner"
    script = f"import sys, {modules}; print({{'tensorflow', 'ml_dtypes'}} & set(sys.modules))"
    assert run([sys.executable, "-c", script], tmp_path).stdout == "set()\n"


def test_every_public_name_resolves():
    assert [getattr(tfspark, name).__name__ for name in tfspark.__all__] == tfspark.__all__


def test_type_checkers_see_the_same_names_from_the_same_modules():
    tree = ast.parse((ROOT / "tfspark" / "__init__.py").read_text())
    (branch,) = (node for node in tree.body if isinstance(node, ast.If))
    declared = {node.names[0].asname: node.module.removeprefix("tfspark.") for node in branch.body}
    assert declared == tfspark._MODULE_OF
