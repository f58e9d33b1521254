import re
import sys

import pyarrow.parquet as pq

from tests.harness import ROOT, run


def test_it_writes_the_digits_and_learns_them_from_the_files(tmp_path):
    script = ROOT / "examples" / "lenet" / "train.py"
    result = run([sys.executable, script, "--parquet", "table", "--epochs=1"], tmp_path)
    assert (
        float(re.fullmatch(r"accuracy on 1,000 held-out images: (\S+)\n", result.stdout)[1]) > 0.9
    )
    written = pq.read_table(tmp_path / "table" / "digits-training.parquet")
    assert (written.num_rows, written.column_names) == (4000, ["image", "label"])
