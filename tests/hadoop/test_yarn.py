"""The manual's recipes on YARN, which limits both physical and virtual memory."""

import shutil

import numpy as np
import pandas as pd
import pytest

from tests.hadoop import train
from tests.hadoop.recipes import recipe
from tests.hadoop.servers import mini_cluster
from tfspark import TFNet, TrainSummary
from tfspark.train.checkpoints import CheckpointStore

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with mini_cluster(tmp_path_factory.mktemp("hadoop")) as started:
        started.shell(recipe("dfs -put"), tmp_path_factory.mktemp("upload"))
        yield started


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_train_lose_a_container_resume_from_hdfs_and_score(cluster, tmp_path, mode):
    shutil.copy(train.__file__, tmp_path)
    cluster.shell(recipe(f"yarn --deploy-mode {mode}") + f"hdfs dfs -get /{mode} found", tmp_path)
    found, model = tmp_path / "found", train.new_model()
    model.fit(train.X, train.Y, 16, 3, verbose=0, shuffle=False)
    expected = model.predict(train.X, verbose=0)

    scores = np.stack(pd.read_parquet(found / "scores").prediction)
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    exported = TFNet.from_saved_model(found / "export").forward([train.X[:, 0], train.X[:, 1]])
    np.testing.assert_allclose(exported, expected, atol=1e-5)
    assert CheckpointStore(found / "model").load(None)[2].step == 8
    assert TrainSummary(found, "logs").read_scalar("Loss")[-1][0] == 8
    log = "\n".join(pd.read_parquet(found / "log").line)
    assert "relaunching from step 4" in log
    assert log.count("training on 2 workers") == 3
