"""The shape-lint command. What it executes runs in child processes, Spark included."""

import json
import re
import shutil
import subprocess
import sysconfig
import textwrap
from pathlib import Path

import pytest

from tfspark.lint.cli.formats import FORMATS
from tfspark.lint.cli.local_spark import submit_arguments
from tfspark.lint.findings import Finding
from tfspark.lint.rules import RULES

MODEL = """\
import tensorflow.compat.v1 as tf

def wrong():
    x, y = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None], "y")
    print("some chatter")
    return tf.reduce_mean(tf.square(tf.matmul(x, tf.get_variable("w", [4, 1])) - y))

def unbuildable():
    return tf.matmul(tf.placeholder(tf.float32, [None, 4]), tf.get_variable("w", [5, 1]))
"""

TRAINING = """\
import sys
import numpy as np, tensorflow.compat.v1 as tf
from tfspark import SGD, TFDataset, TFOptimizer, init_nncontext

sc = init_nncontext({"spark.master": "yarn", "spark.submit.deployMode": "cluster"})
assert sc.master.startswith("local") and sys.argv[1:] == ["--rows", "8"], (sc.master, sys.argv)
rdd = sc.parallelize([[np.ones(4), 1]] * 32)
x, y = TFDataset.from_rdd(rdd, ["x", "y"], [[4], [1]], [tf.float32, tf.int32], 16).tensors
logits = tf.matmul(x, tf.get_variable("w", [4, 3]))
loss = tf.losses.sparse_softmax_cross_entropy(tf.squeeze(y), logits)
optimizer = TFOptimizer(loss, SGD())
try:
    optimizer.optimize()
finally:
    open("went on", "w").close()
"""


def write(name, text):
    """As a Windows editor would: with a BOM and CRLF."""
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return str(path)


def notebook(*cells):
    listed = [{"cell_type": "markdown", "source": ["# A title"]}]
    listed += [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": listed, "nbformat": 4}, indent=1)


def test_the_installed_command_says_that_it_runs_scripts():
    command = shutil.which("shape-lint", path=sysconfig.get_path("scripts"))
    said = subprocess.run([command, "--help"], capture_output=True, text=True, timeout=60)
    assert said.returncode == 0 and "runs each script in a sandbox" in said.stdout


@pytest.mark.parametrize("code", RULES)
def test_explain(shape_lint, code):
    status, out, _ = shape_lint("--explain", code)
    assert status == 0 and out.startswith(f"{code}: ") and "\nBad:\n" in out and "\nGood:\n" in out


def test_the_manual_lists_every_rule():
    manual = (Path(__file__).parents[2] / "docs" / "shape-lint.md").read_text()
    rules = manual.partition("## Rules")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", rules, re.MULTILINE)) == sorted(RULES)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "give something to check"),
        (["--explain", "nope"], "unknown finding code 'nope'; the codes are activation-"),
        (["a.py", "--ignore", "py-func,nope"], "unknown finding code 'nope'"),
        (["a.py", "--batch-size", "0"], "must be a positive whole number"),
        (["absent.py"], "absent.py: no such file or folder"),
        (["notes.txt"], "cannot check this kind of file"),
    ],
)
def test_bad_arguments(shape_lint, arguments, complaint):
    write("notes.txt", "")
    status, out, err = shape_lint(*arguments)
    assert (status, out) == (2, "")
    assert complaint in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["empty.py"], "nothing to check"),
        (["plain.py"], "it imports no TensorFlow or Keras"),
        (["hangs.py", "--timeout", "1"], "it reached no new step in 1 s"),
        (["broken.py"], "SyntaxError at broken.py:2"),
        (["raises.py"], "ValueError at raises.py:1: cannot reshape array"),
        (["exits.py"], "it exited with status 2 before training\nshape-lint: exits.py: its last"),
        (["killed.py"], "its process ended with status 9"),
        (["broken.ipynb"], "not a notebook of format 4"),
    ],
)
def test_a_script_that_cannot_be_checked_is_skipped(shape_lint, arguments, complaint):
    write("plain.py", "import os; os._exit(9)\n")
    write("broken.py", "a = 1\nb = = 2\n")
    write("broken.ipynb", "{")
    for name, code in {
        "empty.py": "",
        "hangs.py": "import time; time.sleep(100)",
        "raises.py": "import numpy; numpy.ones(3).reshape(2, 2)",
        "exits.py": "import argparse; p = argparse.ArgumentParser(); p.error('no --data')",
        "killed.py": "import os; os._exit(9)",
    }.items():
        write(name, f"import keras; {code}\n")
    status, out, err = shape_lint(*arguments)
    assert (status, out) == (0, "shape-lint: 0 checked, 1 skipped\n")
    assert f"{arguments[0]}: skipped: {complaint}" in err and "Traceback" not in err
    assert shape_lint(*arguments, "--strict") == (2, "", err)


def test_a_function_as_json(shape_lint, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", "/no/java/here")
    path = write("my models/the model.py", MODEL)
    status, out, err = shape_lint("my models/the model.py:wrong", "--format", "json", "absent.py")
    (finding,) = json.loads(out)
    assert status == 2 and err == "shape-lint: absent.py: no such file or folder\n"
    assert finding.keys() == {
        "code",
        "severity",
        "message",
        "filename",
        "line",
        "help",
        "details",
        "cell",
    }
    assert (finding["code"], finding["filename"], finding["line"]) == (
        "cross-record-broadcast",
        path,
        6,
    )


def test_tensorflows_own_refusal_is_a_finding(shape_lint):
    write("script.py", MODEL + "tf.disable_eager_execution()\nunbuildable()\n")
    status, out, _ = shape_lint("script.py")
    assert status == 1
    assert out.splitlines()[0].startswith("error[build-error]")
    assert "--> script.py:9   return tf.matmul(" in out
    assert "Dimensions must be equal, but are 4 and 5\n  input shapes: [?,4], [5,1]\n" in out


@pytest.mark.starts_spark
def test_a_script_runs_on_local_spark_and_stops_at_optimize(real_shape_lint):
    write("train it.py", TRAINING)
    status, out, err = real_shape_lint("train it.py", "--", "--rows", "8")
    assert (status, err) == (1, "")
    assert out.startswith("warning[bare-squeeze]") and "--> train it.py:10   loss = " in out
    assert not Path("went on").exists()


@pytest.mark.starts_spark
def test_a_notebook(real_shape_lint):
    setup = textwrap.dedent("""\
        %matplotlib inline
        !touch shell-ran
        %env MY_SETTING=on
        import os, numpy as np, tensorflow.compat.v1 as tf
        from pyspark.sql import SparkSession
        from tfspark import SGD, TFDataset, TFOptimizer
        assert os.environ["MY_SETTING"] == "on" and os.path.exists("train.ipynb")
        sc = SparkSession.builder.master("spark://127.0.0.1:1").getOrCreate().sparkContext
        """)
    model = textwrap.dedent("""\
        %%time
        rdd = sc.parallelize([[np.ones(4), 1.0]] * 32)
        x, y = TFDataset.from_rdd(rdd, ["x", "y"], [[4], []], [tf.float32] * 2, 16).tensors
        loss = tf.reduce_mean(tf.square(tf.matmul(x, tf.get_variable("w", [4, 1])) - y))
        """)
    train = "%time TFOptimizer(loss, SGD()).optimize()"
    write("books/train.ipynb", notebook(setup, "%%bash\ntouch shell-ran", model, train))
    status, out, err = real_shape_lint("books/train.ipynb")
    assert (status, err) == (1, "")
    assert "--> books/train.ipynb, cell 4, line 4   loss = tf.reduce_mean(" in out
    assert not Path("books/shell-ran").exists()


def test_submit_arguments_lose_the_cluster_and_keep_the_rest():
    given = "--master=yarn --deploy-mode cluster --conf spark.task.cpus=8 "
    given += "--conf 'a=b c' --jars x.jar pyspark-shell"
    assert submit_arguments(given) == "--conf 'a=b c' --jars x.jar pyspark-shell"


def test_github_annotations():
    in_file = Finding(
        "py-func", "error", "100% wrong", "a,b.py", 3, "one\ntwo", details=("x: [N]",)
    )
    in_cell = Finding("py-func", "warning", "wrong", "a.ipynb", 3, "mend", cell=2)
    assert FORMATS["github"]([in_file, in_cell]).splitlines() == [
        "::error file=a%2Cb.py,line=3,title=py-func::100%25 wrong%0Ax: [N]%0Ahelp: one%0Atwo",
        "::warning file=a.ipynb,title=py-func::cell 2, line 3: wrong%0Ahelp: mend",
    ]


def test_a_clean_graph_exits_with_0(shape_lint):
    write("model.py", MODEL)
    assert shape_lint("model.py:wrong", "--ignore", "cross-record-broadcast") == (
        0,
        "shape-lint: no findings\n",
        "",
    )
