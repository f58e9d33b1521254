"""--fix and --diff. test_script_mistakes.py shows that fixed programs pass and run."""

import json
from pathlib import Path

import pytest

from tests.lint.mistakes import KERAS, SESSION
from tests.lint.test_cli import notebook, write

FIT = (
    KERAS
    + """\
model = keras.Sequential([layers.Dense(3, "softmax")])
model.compile( 'adam', loss =
\t'categorical_crossentropy' )   # größer
model.fit(x, ids)"""
)
FIXED = FIT.replace("'categorical", "'sparse_categorical")
PLACEHOLDERS = (
    "a, b = tf.placeholder(tf.float32, [None, 6, 6, 1]), tf.placeholder(tf.float32, [None])\n"
)


def test_a_fix_keeps_quotes_spaces_line_ends_and_the_byte_order_mark(shape_lint):
    path = Path(write("train.py", FIT))
    assert shape_lint("train.py", "--fix") == (
        0,
        "shape-lint: no findings\n",
        "shape-lint: train.py: fixed 1 error\n",
    )
    assert path.read_bytes() == Path(write("expected.py", FIXED)).read_bytes()


def test_a_diff_changes_no_file(shape_lint):
    Path("train.py").write_text(FIT)
    status, out, err = shape_lint("train.py", "--diff")
    assert (status, err) == (1, "shape-lint: train.py: would fix 1 error\n")
    assert [line for line in out.splitlines() if line[0] in "+-"] == [
        "--- train.py",
        "+++ train.py",
        "-\t'categorical_crossentropy' )   # größer",
        "+\t'sparse_categorical_crossentropy' )   # größer",
    ]
    assert Path("train.py").read_text() == FIT


def test_an_edit_that_would_break_the_next_layer_is_not_made(shape_lint):
    script = SESSION + PLACEHOLDERS
    script += "flat = tf.reshape(a, [-1, 12])\n"
    script += "out = tf.matmul(flat, tf.get_variable('w', [12, 1]))[:, 0]\n"
    script += "train(tf.reduce_mean(tf.square(out - b)), {a: images, b: target})\n"
    Path("train.py").write_text(script)
    status, out, err = shape_lint("train.py", "--fix")
    assert (status, err) == (1, "") and out.startswith("error[flatten-size]")
    assert "use tf.reshape" not in out and Path("train.py").read_text() == script


@pytest.mark.parametrize(
    "script",
    [
        FIT.replace("fit(x, ids)", "fit(x, ids / 2)"),
        FIT + "\nmodel.fit(x, onehot)",
        FIT.replace("Dense(3", "Dense(1").replace("'categorical", "'binary"),
    ],
    ids=["labels_are_no_ids", "another_fit_needs_the_loss", "three_classes_for_a_sigmoid"],
)
def test_an_edit_that_brings_another_finding_is_not_made(shape_lint, script):
    Path("train.py").write_text(script)
    assert shape_lint("train.py", "--fix")[::2] == (1, "")
    assert Path("train.py").read_text() == script


def test_a_mistake_that_hid_another_is_fixed_with_it(shape_lint):
    script = SESSION + PLACEHOLDERS
    script += "größe = 1; out = dense(tf.reshape(a, [-1, 12]), größe)\n"
    script += "train(tf.reduce_mean(tf.square(out - b)), {a: images, b: target})\n"
    Path("train.py").write_text(script)
    assert shape_lint("train.py", "--fix")[::2] == (0, "shape-lint: train.py: fixed 2 errors\n")
    expected = script.replace("[-1, 12]", "[-1, 6 * 6]").replace("(out - b)", "(out[:, 0] - b)")
    assert Path("train.py").read_text() == expected


def test_a_fix_in_an_imported_module(shape_lint):
    Path("nets.py").write_text(FIT.removesuffix("model.fit(x, ids)"))
    Path("train.py").write_text("from nets import ids, model, x\nmodel.fit(x, ids)\n")
    assert shape_lint("train.py", "--fix")[0] == 0
    assert Path("nets.py").read_text() == FIXED.removesuffix("model.fit(x, ids)")


@pytest.mark.parametrize(
    ("layout", "encoding"),
    [({"indent": 1, "ensure_ascii": False}, "utf-8-sig"), ({"separators": (",", ":")}, "utf-16")],
    ids=["indented", "minified"],
)
def test_a_fix_in_a_notebook_changes_one_string(shape_lint, layout, encoding):
    def book(code):
        parsed = json.loads(notebook("%matplotlib inline", code))
        parsed["cells"].insert(0, {"cell_type": "markdown", "source": FIT.splitlines(True)})
        return json.dumps(parsed, **layout).replace("%m", "\\u0025m").encode(encoding)

    Path("train.ipynb").write_bytes(book(FIT))
    assert shape_lint("train.ipynb", "--fix")[0] == 0
    assert Path("train.ipynb").read_bytes() == book(FIXED)


def test_a_fix_keeps_a_declared_encoding(shape_lint):
    Path("train.py").write_bytes(f"# coding: latin-1\n{FIT}".encode("latin-1"))
    assert shape_lint("train.py", "--fix", "--strict")[0] == 0
    assert Path("train.py").read_bytes() == f"# coding: latin-1\n{FIXED}".encode("latin-1")


def test_a_file_that_python_cannot_decode_is_left_alone(shape_lint):
    Path("train.py").write_bytes(FIT.encode("cp1252"))
    status, _, err = shape_lint("train.py", "--fix", "--strict")
    assert status == 2 and "train.py:10: the file is not in utf-8; save it as UTF-8" in err
    assert Path("train.py").read_bytes() == FIT.encode("cp1252")
