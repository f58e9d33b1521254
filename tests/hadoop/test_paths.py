"""Every kind of file on real HDFS and S3 servers, through Spark, which alone has the keys."""

import os
import shlex
import textwrap

import botocore.session
import pytest
from botocore.exceptions import BotoCoreError, ClientError

from tests.hadoop.recipes import JARS, ROOT
from tests.hadoop.servers import mini_cluster
from tests.harness import spark_submit
from tests.spark.faults import eventually
from tests.storage.servers import KEY, SECRET, seaweedfs

pytestmark = pytest.mark.timeout(600)

PROGRAM = """
    import sys
    sys.modules["s3fs"] = None
    import pytest
    from pyspark.sql import SparkSession
    from tests.harness import assert_short
    from tests.storage.models import KINDS, save_checkpoint
    from tfspark import check_writable, init_nncontext
    from tfspark.storage import locate
    from tfspark.train.checkpoints import KEEP, CheckpointStore

    ROOTS = "hdfs:///a b", "hdfs://localhost:8020/c", "s3a://models/d"
    for root in ROOTS:  # before the session
        check_writable(f"{root}/model.keras")
    sc = init_nncontext()
    for root in ROOTS:
        for kind, (save, load) in KINDS.items():
            for number in (2, 3) if kind != "export" else (3,):
                save(f"{root}/{kind}", number)
            assert load(f"{root}/{kind}") == 3, (root, kind)
        assert not [each for each in locate(root).children() if each.name[0] == "."]
        store = CheckpointStore(f"{root}/pruned")
        for step in range(1, KEEP + 3):
            save_checkpoint(None, step, store)
        assert len(locate(f"{root}/pruned/run-1").children()) == KEEP
        with pytest.raises(FileNotFoundError):
            KINDS["checkpoints"][1](f"{root}/none")

    session = SparkSession.builder.getOrCreate()
    session.conf.set("fs.s3a.bucket.other.secret.key", "wrong")
    with pytest.raises(OSError, match="AccessDenied") as error:
        KINDS["checkpoints"][1]("s3a://other/model")
    assert_short(error, lines=1)
    assert not isinstance(error.value, FileNotFoundError)

    sc.stop()
    assert [KINDS["model.keras"][1](f"{root}/model.keras") for root in ROOTS] == [3, 3, 3]
"""


def has_buckets(client):
    try:
        made = {each["Name"] for each in client.list_buckets()["Buckets"]}
        for name in {"models", "other"} - made:
            client.create_bucket(Bucket=name)
        return client.put_object(Bucket="models", Key="first", Body=b"x" * 5000)
    except (BotoCoreError, ClientError):
        return False


def test_hdfs_and_s3a_need_no_library_and_no_key_of_pythons(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "s3").mkdir()
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
    with seaweedfs(tmp_path / "s3") as (_, port):
        endpoint = f"http://127.0.0.1:{port}"
        s3a = {
            "endpoint": endpoint,
            "endpoint.region": "us-east-1",
            "path.style.access": "true",
            "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
            "access.key": KEY,
            "secret.key": SECRET,
        }
        defaults = {f"spark.hadoop.fs.s3a.{key}": value for key, value in s3a.items()}
        names = "hadoop-aws", "bundle", "analyticsaccelerator"
        jars = (str(jar) for jar in JARS.iterdir() if jar.name.startswith(names))
        defaults["spark.driver.extraClassPath"] = os.pathsep.join(jars)
        client = botocore.session.Session().create_client(
            "s3", "us-east-1", None, False, None, endpoint, KEY, SECRET
        )
        with mini_cluster(tmp_path, spark_defaults=defaults) as cluster:
            eventually(lambda: has_buckets(client), 60)
            command = shlex.join([*spark_submit("local[1]"), "program.py"])
            cluster.shell(f"PYTHONPATH={shlex.quote(str(ROOT))} {command}", tmp_path)
            assert "model.keras" in cluster.shell("hdfs dfs -ls '/a b'", tmp_path)
        assert client.head_object(Bucket="models", Key="d/export/saved_model.pb")["ContentLength"]
