"""A container that YARN kills for memory."""

import textwrap

import pytest

from tests.hadoop.recipes import PACKED
from tests.hadoop.servers import mini_cluster

pytestmark = pytest.mark.timeout(600)

PROGRAM = """
    import warnings
    from train import X, Y, new_model
    from tfspark import ClusterError, MaxEpoch, TFDataset, TFOptimizer, init_nncontext

    init_nncontext()
    warnings.showwarning = lambda message, *_: print("warned:", message)
    dataset = TFDataset.from_ndarrays((X, Y), batch_size=16)
    optimizer = TFOptimizer.from_keras(new_model(), dataset, num_workers=2)
    try:
        optimizer.optimize(MaxEpoch(10_000))
    except ClusterError as error:
        print("refused:", error)
"""


@pytest.mark.parametrize("kind", ["physical", "virtual"])
def test_the_setting_is_named_before_and_after_and_nothing_is_retried(tmp_path, kind):
    """Two workers do not fit in 1 GB, nor in the address space that YARN allows for 3 GB."""
    site = {"yarn.nodemanager.vmem-check-enabled": str(kind == "virtual").lower()}
    defaults = {
        "spark.pyspark.python": PACKED / "env" / "bin" / "python",
        "spark.executor.instances": 1,
        "spark.executor.cores": 2,
        "spark.executor.memory": "600m",
        "spark.executor.memoryOverhead": "2400m" if kind == "virtual" else "400m",
        "spark.yarn.am.memoryOverhead": "2g",
    }
    (tmp_path / "train.py").symlink_to(__file__.replace("test_memory", "train"))
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
    with mini_cluster(tmp_path, site, defaults) as cluster:
        output = cluster.shell("spark-submit --master yarn program.py", tmp_path)
    (warning,) = (line for line in output.splitlines() if line.startswith("warned:"))
    assert "set spark.executor.memoryOverhead=" in warning
    error = output.partition("refused:")[2].splitlines()[0]
    assert f"YARN killed executor 1 for using too much {kind} memory" in error
    assert "spark.executor.memoryOverhead" in error
    assert "relaunching" not in output
