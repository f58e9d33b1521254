"""A script whose data is missing is checked all the same, and a stand-in causes no error."""

import json
import textwrap
from pathlib import Path

import pytest

from tests.lint.test_cli import notebook, write
from tests.lint.test_script_mistakes import PROGRAMS, some_in_ci

TUTORIALS = sorted(PROGRAMS.glob("tutorials/*.py"))
HEADER = """\
import keras, numpy as np, tensorflow as tf
from keras import layers
x, y = np.load("absent.npy")
def trained(*stack, loss, **more):
    model = keras.Sequential(stack)
    model.compile("sgd", loss, **more)
    model.fit(x, y)
"""
SPARSE = "loss='sparse_categorical_crossentropy'"


@pytest.fixture
def check(shape_lint, tmp_path, monkeypatch):
    """Gives each finding's severity and code, and stderr."""
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # no earlier download is found

    def run(source, name="train.py"):
        write(name, source)
        status, out, err = shape_lint(name, "--format", "json", "--strict")
        found = [f"{finding['severity']} {finding['code']}" for finding in json.loads(out)]
        return found if status != 2 else None, err

    return run


@pytest.mark.parametrize("path", some_in_ci(TUTORIALS, 5), ids=lambda path: path.stem)
def test_a_tutorial_is_checked_offline(check, path):
    found, err = check(path.read_text())
    if path.stem == "facades_pix2pix":  # only its pictures say what its own loop gets
        assert found is None and "skipped: " in err
    else:
        assert found == [] and "used stand-ins from" in err and "does not run" not in err


@pytest.mark.parametrize(
    ("name", "right", "wrong", "due"),
    [
        ("churn_table", '"sigmoid"', '"softmax"', "warning single-class"),
        ("imdb_lstm", "Embedding(words,", "Embedding(words // 2,", "error id-out-of-range"),
        ("datasets_pipeline", "=True),", "=False),", "warning logits-as-probabilities"),
        (
            "session_softmax",
            "logits=logits",
            "logits=tf.sigmoid(logits)",
            "warning squashed-logits",
        ),
        ("movie_ratings", ", axis=1, keepdims=True", "", "warning batch-reduced-early"),
    ],
)
def test_a_mistake_in_a_tutorial_is_found(check, name, right, wrong, due):
    source = (PROGRAMS / "tutorials" / f"{name}.py").read_text()
    assert check(source.replace(right, wrong))[0] == [due]


def test_a_mistake_that_needs_no_data_is_an_error_and_the_unchecked_rules_are_named(check):
    script = "trained(keras.Input((4,)), layers.Dense(1, 'softmax'), loss='binary_crossentropy')"
    found, err = check(notebook("!wget absent.npy", HEADER, script), "train.ipynb")
    assert found == ["error single-class"]
    assert "used stand-ins from train.ipynb, cell 3, line 3" in err and "label-encoding" in err


@pytest.mark.parametrize(
    "script",
    [
        """
        def pinball(truth, guess):
            return keras.ops.mean(keras.ops.abs(truth - guess[:, 0]))
        trained(keras.Input((4,)), layers.Dense(3), loss=pinball)
        """,
        """
        inputs = keras.Input((4,))
        heads = {"kind": layers.Dense(3, "softmax")(inputs), "age": layers.Dense(1)(inputs)}
        model = keras.Model({"features": inputs}, heads)
        rate = keras.optimizers.schedules.CosineDecay(0.1, len(x))
        losses = {"kind": "sparse_categorical_crossentropy", "age": "mse"}
        model.compile(keras.optimizers.SGD(rate), losses)
        model.fit(x, y)
        """,
        """
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
        model.compile("sgd", "binary_crossentropy")
        model.fit(tf.data.TFRecordDataset("absent.tfrecord").batch(2))
        """,
        f"""
        import os, sys
        if not os.path.exists("absent.npy"):
            sys.exit("download it first")
        while x.any():
            assert len(x) == len(y)
            break
        last = layers.Dense(y.max() + 1, "softmax")
        trained(layers.Conv2D(2, 3), layers.Flatten(), last, {SPARSE})
        """,
    ],
    ids=["own_loss", "two_heads", "lazy_dataset", "no_input"],
)
def test_a_sound_model_is_clean(check, script):
    found, err = check(HEADER + textwrap.dedent(script))
    assert found == [] and "does not run" not in err and "ended early" not in err, err


@pytest.mark.parametrize(
    "script",
    [
        "trained(keras.Input((x.shape[1],)), layers.Reshape((7, 7)), loss='mse')",
        "trained(layers.Dense(y.max()), layers.Reshape((7, 7)), loss='mse')",
        f"""
        from absent_package import Softmax
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
        model.add(Softmax())
        model.compile("sgd", {SPARSE})
        model.fit(x, y)
        """,
    ],
    ids=["input_size", "layer_size", "missing_layer"],
)
def test_a_model_that_its_stand_ins_do_not_fit_is_skipped(check, script):
    found, err = check(HEADER + textwrap.dedent(script))
    assert found is None and "skipped: FileNotFoundError at train.py:3" in err


def test_the_scripts_own_remedy_comes_first(check):
    script = """
        try:
            model = keras.saving.load_model("absent.keras")
        except ValueError:
            model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
        model.compile("sgd", "categorical_crossentropy")
        raise RuntimeError("before fit")
        """
    assert check(HEADER + textwrap.dedent(script))[0] == ["warning logits-as-probabilities"]


def test_data_that_is_there_needs_no_stand_in(check):
    Path("rows.csv").write_text("1,5\n2,6\n")
    script = HEADER.replace(
        'load("absent.npy")', 'loadtxt("rows.csv", delimiter=",").T[:, :, None]'
    )
    found = check(f"{script}trained(layers.Dense(3, 'softmax'), {SPARSE})")
    assert found == (["error id-out-of-range"], "")


def test_a_skip_names_the_users_line(check):
    found, err = check("import keras, pandas\npandas.read_csv('absent.csv')\n")
    assert found is None and "skipped: FileNotFoundError at train.py:2:" in err


@pytest.mark.starts_spark
def test_a_missing_table_under_tfoptimizer(check):
    script = """
        import keras, pyspark.sql
        from tfspark import MaxEpoch, TFDataset, TFOptimizer
        table = pyspark.sql.SparkSession.builder.getOrCreate().read.parquet("absent")
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "softmax")])
        model.compile("sgd", "binary_crossentropy")
        dataset = TFDataset.from_dataframe(table, "x", "y", batch_size=8)
        TFOptimizer.from_keras(model, dataset).optimize(MaxEpoch(1))
        """
    assert check(textwrap.dedent(script))[0] == ["error single-class"]
