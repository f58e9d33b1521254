import sys

from tests.harness import run

IN_SPARK_TASKS = ["inference", "sources.arrow", "sources.tasks", "sources.tfrecord_format", "split"]


def test_what_spark_tasks_import_leaves_tensorflow_out(tmp_path):
    modules = ", ".join(f"tfspark.data.{name}" for name in IN_SPARK_TASKS)
    script = f"import sys, {modules}; print('tensorflow' in sys.modules)"
    assert run([sys.executable, "-c", script], tmp_path).stdout == "False\n"
