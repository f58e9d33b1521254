import re
import sys

import tfspark
from tests.harness import ROOT, run


def test_importing_it_loads_neither_tensorflow_nor_spark(tmp_path):
    script = "import sys, tfspark; print({'tensorflow', 'pyspark'} & set(sys.modules))"
    assert run([sys.executable, "-c", script], tmp_path).stdout == "set()\n"


def test_sparks_python_workers_do_not_load_tensorflow(tmp_path):
    modules = "tfspark.cluster.task, tfspark.cluster.warming, tfspark.data.split"
    script = f"import sys, {modules}; print('tensorflow' in sys.modules)"
    assert run([sys.executable, "-c", script], tmp_path).stdout == "False\n"


def test_every_public_name_resolves():
    assert [getattr(tfspark, name).__name__ for name in tfspark.__all__] == tfspark.__all__


def test_the_readmes_program_prints_what_it_says(sc, graph, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(program, {"__name__": "__main__"})
    assert program.endswith("# " + capsys.readouterr().out)
