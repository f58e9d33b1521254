import re
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

from tests.harness import ROOT, run


@pytest.mark.starts_spark
def test_three_nights_each_in_a_new_process(tmp_path):
    script, scores = ROOT / "examples" / "nightly_clicks" / "train.py", []
    for day in "123":
        printed = run([sys.executable, script, "--day", day, "--model-dir", "m"], tmp_path).stdout
        assert ("ads are new" in printed) == (day != "1")
        table = pd.read_parquet(tmp_path / "m" / f"day-{day}" / "scores")
        found = np.concatenate(table["prediction"])
        scores.append(roc_auc_score(table["clicked"], found))
        assert float(re.search(r"log: (\S+)", printed)[1]) == pytest.approx(scores[-1], abs=0.005)
    assert scores[2] > scores[0] + 0.03  # a day's log has only five rows for each ad
    served = tf.saved_model.load(str(tmp_path / "m" / "day-3" / "model"))
    inputs = {name: tf.constant(table[name].to_numpy()) for name in ("ad", "site")}
    (output,) = served.signatures["serving_default"](**inputs).values()
    np.testing.assert_allclose(output[:, 0], found, atol=1e-5)
