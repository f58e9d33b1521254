"""How a script runs under the command: it never trains, and each of its models is checked."""

import json
import textwrap

import pytest

from tests.lint.mistakes import KERAS, SESSION
from tests.lint.test_cli import notebook, write

MODELS = (
    KERAS
    + """\
def classifier(units, activation, loss):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(units, activation)])
    model.compile("sgd", loss, metrics=["accuracy"])
    return model
sound = classifier(3, "softmax", "sparse_categorical_crossentropy")
"""
)
FAULTY_FIT = 'classifier(3, "softmax", "categorical_crossentropy").fit(x, ids)\n'
GRAPH = (
    SESSION
    + """\
a, b = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None])
out = dense(a, 1)
loss = tf.reduce_mean(tf.square(out[:, 0] - b))
step = tf.train.GradientDescentOptimizer(1.0).minimize(loss)
session = tf.Session()
session.run(tf.global_variables_initializer())
"""
)
TAPE = (
    MODELS
    + """\
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(sound(x) - onehot))
    sound.optimizer.apply(tape.gradient(loss, sound.weights), sound.weights)
"""
)


@pytest.fixture
def run(shape_lint):
    """Checks a script, and gives the codes of its findings and what was said on stderr."""

    def check(*parts, name="train.py"):
        if parts:
            write(name, "".join(map(textwrap.dedent, parts)))
        status, out, err = shape_lint(name, "--format", "json")
        codes = [finding["code"] for finding in json.loads(out)]
        assert status == int(bool(codes)), err
        return codes, err

    return check


def test_a_traced_loop_is_not_run(run):
    loop = "@tf.function\ndef epoch():\n    for _ in tf.range(10**9):\n        step()\nepoch()\n"
    assert run(TAPE, loop) == ([], "")


def test_a_bad_predict_after_the_last_step_is_found(run):
    assert run(MODELS, "sound.fit(x, ids)\nsound.predict(x[0])\n") == (["build-error"], "")


def test_a_loss_that_is_only_fetched_is_checked(run):
    script = """
        wrong = tf.reduce_mean(tf.square(out - b))
        tf.train.GradientDescentOptimizer(1.0).minimize(wrong)
        lone = tf.nn.softmax_cross_entropy_with_logits_v2(tf.stack([b, 1 - b], 1), out)
        session.run(tf.reduce_mean(lone), {a: x, b: flag})
        session.run(wrong, {a: x, b: target})
        """
    assert run(GRAPH, script) == (["single-class", "cross-record-broadcast"], "")


def test_a_session_with_nothing_to_feed_is_clean(shape_lint):
    write("train.py", GRAPH + "session.run(tf.reduce_sum(tf.trainable_variables()[0]))\n")
    assert shape_lint("train.py", "--strict") == (0, "shape-lint: no findings\n", "")


@pytest.mark.parametrize(
    ("header", "script"),
    [
        (GRAPH, "session.run(tf.reduce_mean(abs(out - b)), {a: rows, b: rows[:, 0]})"),
        (
            MODELS,
            """
            @tf.function
            def step(rows):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(sound(rows)[:, :1] - rows[:, 0] * 2))
                return loss, tape.gradient(loss, sound.weights)
            step(tf.constant(rows))
            """,
        ),
    ],
    ids=["session", "traced"],
)
def test_a_flagged_grid_is_not_computed(run, header, script):
    rows = "rows = np.ones((10**6, 4), 'float32')  # the grid would take 4 TB\n"
    assert run(header, rows, script) == (["cross-record-broadcast"], "")


@pytest.mark.parametrize(
    ("header", "weights", "step"),
    [
        (MODELS, "sound.get_weights()[0]", "sound.fit(x, ids)"),
        (GRAPH, "session.run(tf.trainable_variables()[0])", "session.run(step, {a: x, b: target})"),
        (TAPE, "sound.get_weights()[0]", "step()"),
    ],
    ids=["fit", "session", "tape"],
)
def test_no_weight_changes(run, header, weights, step):
    said = f"before = {weights}\n{step}\nprint(({weights} == before).all() and 1 / 0)\n{step}\n"
    assert "ended early, and no later model was checked: ZeroDivisionError" in run(header, said)[1]


def test_each_model_is_checked(run):
    script = """
        fitted = sound.fit(x, ids, epochs=3, validation_split=0.2)
        lengths = {len(fitted.history[log]) for log in ("loss", "val_accuracy")}
        assert lengths == {fitted.params["epochs"]} == {3}
        loss, accuracy = sound.evaluate(x, ids)
        assert sound.test_on_batch(x, ids, return_dict=True).keys() == {"loss", "accuracy"}
        def later():
            for units, loss in ((1, "binary_crossentropy"), (2, "sparse_categorical_crossentropy")):
                classifier(units, "softmax", loss).fit(x, ids if units > 1 else flag)
        """
    assert run(MODELS, FAULTY_FIT, script, "later()\n") == (
        ["label-encoding", "single-class", "id-out-of-range"],
        "",
    )


@pytest.mark.parametrize(
    ("header", "loop", "later"),
    [
        (TAPE, "while True:\n    step()\n", FAULTY_FIT),
        (TAPE, "fast = tf.function(step)\nfor _ in range(10**9):\n    fast()\n", FAULTY_FIT),
        (
            GRAPH,
            "for _ in range(10**6):\n    for _ in range(10**6):\n"
            "        assert session.run([step, loss], {a: x, b: target})[1] > 0\n",
            "train(tf.reduce_mean(tf.square(out - b)), {a: x, b: target})\n",
        ),
    ],
    ids=["while", "traced", "nested"],
)
def test_an_endless_loop_is_left_for_the_next_model(run, header, loop, later):
    codes, err = run(header, loop, later)
    assert (len(codes), err) == (1, "")


def test_a_loop_in_an_imported_module_is_left_too(run):
    write("trainer.py", "def loop(step):\n    while True:\n        step.train_on_batch(*step.on)\n")
    script = "import trainer\nsound.on = x, ids\ntrainer.loop(sound)\n"
    assert run(MODELS, script, FAULTY_FIT) == (["label-encoding"], "")


def test_a_later_model_that_cannot_be_built_is_a_finding(run):
    later = "layers.Add()([keras.Input((2,)), keras.Input((3,))])\n"
    assert run(MODELS, "sound.fit(x, ids)\n", later, "sound.fit(x, ids)\n") == (["build-error"], "")


def test_a_step_that_cannot_be_traced_is_not_clean(shape_lint):
    write("train.py", MODELS + 'sound.compile("sgd", lambda y, p: p.numpy())\nsound.fit(x, ids)\n')
    status, _, err = shape_lint("train.py", "--strict")
    assert status == 2 and "has no attribute 'numpy'" in err


def test_a_notebook_with_two_models(shape_lint):
    cells = (MODELS, "%time sound.fit(x, ids)", "print('between')", FAULTY_FIT)
    write("train.ipynb", notebook(*cells))
    status, out, err = shape_lint("train.ipynb")
    assert (status, err) == (1, "") and "--> train.ipynb, cell 2, line 10   model.compile(" in out


def test_a_fresh_process_checks_without_java_or_spark(real_shape_lint, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", "/no/java/here")
    script = "import sys\nassert 'pyspark' not in sys.modules\n"
    write("train.py", MODELS + "sound.fit(x, ids)\n" + script + FAULTY_FIT)
    status, out, err = real_shape_lint("train.py")
    assert (status, err) == (1, "") and out.startswith("error[label-encoding]")


def test_a_fresh_process_heeds_the_scripts_choice_of_keras(real_shape_lint):
    script = 'import os\nos.environ["TF_USE_LEGACY_KERAS"] = "1"\n' + MODELS.replace(
        "import keras, tensorflow as tf\nfrom keras import layers, ops",
        "import tensorflow as tf\nkeras, layers = tf.keras, tf.keras.layers",
    )
    write("train.py", script + "assert 'tf_keras' in type(sound).__module__\n" + FAULTY_FIT)
    status, out, err = real_shape_lint("train.py")
    assert (status, err) == (1, "") and out.startswith("error[label-encoding]")


def test_a_loop_inside_a_later_step_does_not_end_its_check(run):
    script = """
        class Twice(keras.Sequential):
            def train_step(self, data):
                for _ in range(2):
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
                    tape.gradient(loss, self.weights)
                return {"loss": loss}
        twice = Twice([layers.Dense(1)])
        twice.compile("sgd")
        sound.fit(x, ids)
        twice.fit(x, target)
        """
    assert run(MODELS, script) == (["cross-record-broadcast"], "")


def test_a_model_that_was_loaded_is_still_compiled(run):
    script = """
        classifier(3, "softmax", "categorical_crossentropy").save("model.keras")
        keras.models.load_model("model.keras").fit(x, ids)
        """
    assert run(MODELS, script) == (["label-encoding"], "")


def test_a_sequential_with_no_input_may_need_a_static_batch_size(run):
    script = """
        model = keras.Sequential([layers.SimpleRNN(2, stateful=True), layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(series, target, batch_size=11, shuffle=False)
        """
    assert run(KERAS, script) == ([], "")


def test_a_recurrent_layer_under_an_eager_tape(run):
    script = """
        cell = layers.GRU(3)
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(ids, tf.nn.softmax(cell(series)))
        tape.gradient(loss, cell.weights)
        """
    assert run(KERAS, script) == (["squashed-logits"], "")


def test_empty_data_is_not_clean(shape_lint):
    write("train.py", MODELS + "sound.fit(x[:0], ids[:0])\n")
    status, _, err = shape_lint("train.py", "--strict")
    assert status == 2 and "no record to check: fit got empty data at train.py:" in err
