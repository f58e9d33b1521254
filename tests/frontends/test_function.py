"""``from_function`` against a ``GradientTape`` loop in this process."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.frontends.keras.twins import assert_same_variables
from tests.harness import classification
from tfspark import (
    SGD,
    MaxEpoch,
    MaxIteration,
    SeveralIteration,
    ShapeError,
    TFDataset,
    TFOptimizer,
    TrainingError,
)

pytestmark = [
    pytest.mark.usefixtures("without_spark"),
    pytest.mark.filterwarnings("error::tfspark.TFSparkWarning"),
]
DATA, HELD = classification(34), classification(21, seed=1)


class Network(tf.Module):
    """Creates its variables in its first call, and keeps a moving mean of its inputs."""

    kernel = None

    def __call__(self, x, training=False):
        if self.kernel is None:
            start = np.random.default_rng(0).normal(size=(x.shape[1], 3)).astype("float32")
            self.kernel, self.bias = tf.Variable(start), tf.Variable(tf.zeros(3))
            self.centre = tf.Variable(tf.zeros(x.shape[1]), trainable=False)
        if training:
            self.centre.assign(0.5 * self.centre + 0.5 * tf.reduce_mean(x, 0))
        return (x - self.centre) @ self.kernel + self.bias


def rms_entropy(network):
    def loss_fn(x, y, training):
        logits = network(x, training)
        entropies = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
        hits = tf.cast(tf.argmax(logits, 1, y.dtype) == y, tf.float32)
        return tf.sqrt(tf.reduce_mean(entropies**2)), {"accuracy": tf.reduce_mean(hits)}

    return loss_fn


def batches(arrays):
    return [[tf.constant(a[n : n + 16]) for a in arrays] for n in range(0, len(arrays[0]), 16)]


def by_tape(network, optimizer, epochs=2):
    """Train, and return the last epoch's mean loss and accuracy."""
    for _ in range(epochs):
        totals = np.zeros(2)
        for x, y in batches(DATA):
            with tf.GradientTape() as tape:
                loss, metrics = rms_entropy(network)(x, y, True)
            variables = network.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
            totals += np.array([loss, metrics["accuracy"]]) * len(x)
    return totals / len(DATA[0])


def optimizer_for(loss_fn, variables, method, validation=None, **options):
    dataset = TFDataset.from_ndarrays(DATA, 16, val_tensors=validation, shuffle=False)
    options = {"num_workers": 3, "progress": False, **options}
    return TFOptimizer.from_function(loss_fn, variables, method, dataset, **options)


def assert_same(found, expected):
    for own, other in zip(found.variables, expected.variables, strict=True):
        np.testing.assert_allclose(own.numpy(), other.numpy(), atol=1e-5)


def test_a_module_with_validation_and_export(tmp_path):
    ours, theirs = Network(), Network()
    optimizer = optimizer_for(rms_entropy(ours), ours, SGD(0.3), HELD)
    epoch = optimizer.optimize(MaxEpoch(2)).epochs[-1]
    expected = by_tape(theirs, keras.optimizers.SGD(0.3))
    assert tf.executing_eagerly()
    assert_same(ours, theirs)
    assert [epoch["loss"], epoch["accuracy"]] == pytest.approx(expected, abs=1e-5)
    held = [(rms_entropy(theirs)(x, y, False), len(x) / 21) for x, y in batches(HELD)]
    assert epoch["val_loss"] == pytest.approx(sum(float(r[0]) * w for r, w in held), abs=1e-5)
    assert epoch["val_accuracy"] == pytest.approx(sum(float(r[1]["accuracy"]) * w for r, w in held))

    optimizer.export_saved_model(tmp_path / "module")
    optimizer.export_saved_model(tmp_path / "own", outputs=lambda x: {"p": tf.nn.softmax(ours(x))})
    logits = theirs(tf.constant(HELD[0]))
    for name, key, wanted in [("module", "output_0", logits), ("own", "p", tf.nn.softmax(logits))]:
        loaded = tf.saved_model.load(str(tmp_path / name))
        found = loaded.signatures["serving_default"](tf.constant(HELD[0]))
        np.testing.assert_allclose(found[key], wanted, atol=1e-5)


def test_a_keras_optimizer_resumes_from_a_checkpoint(tmp_path):
    first, resumed, theirs = Network(), Network(), Network()
    adams = [keras.optimizers.Adam(0.05, global_clipnorm=0.5) for _ in range(3)]
    optimizer = optimizer_for(rms_entropy(first), first, adams[0], model_dir=tmp_path)
    optimizer.optimize(MaxIteration(4), SeveralIteration(4))
    optimizer = optimizer_for(tf.function(rms_entropy(resumed)), [resumed], adams[1], num_workers=2)
    optimizer.load_checkpoint(tmp_path)
    optimizer.optimize(MaxEpoch(2))
    by_tape(theirs, adams[2])
    assert_same(resumed, theirs)
    assert_same(adams[1], adams[2])


def test_a_dict_of_inputs_keras_layers_and_a_constraint(sc):
    def make():
        keras.utils.set_random_seed(0)
        table, scale = keras.layers.Embedding(3, 4), tf.Variable(1.0, constraint=tf.abs)

        def loss_fn(batch):
            return tf.reduce_mean((table(batch["id"]) - batch["x"]) ** 2) + scale

        return table, scale, loss_fn

    table, scale, loss_fn = make()
    dataset = TFDataset.from_ndarrays({"x": DATA[0], "id": DATA[1]}, 34)
    TFOptimizer.from_function(loss_fn, [table, scale], SGD(3.0), dataset, num_workers=2).optimize()
    theirs, _, loss_fn = make()
    with tf.GradientTape() as tape:
        loss = loss_fn({"x": DATA[0], "id": DATA[1]})
    gradient = tf.convert_to_tensor(tape.gradient(loss, theirs.embeddings.value))
    np.testing.assert_allclose(table.embeddings, theirs.embeddings - 3 * gradient, atol=1e-6)
    assert float(scale) == 2  # |1 - 3|


def test_the_shape_check_names_the_line():
    w = tf.Variable(tf.ones([4, 1]))
    with pytest.raises(ShapeError, match=r"(?s)test_function.py.*lambda x, y"):
        optimizer_for(lambda x, y: tf.reduce_mean((x @ w - tf.cast(y, "float32")) ** 2), [w], SGD())


def test_keras_layers_at_any_depth_of_a_module_are_trained():
    def make():
        keras.utils.set_random_seed(0)
        module, inner, dense = tf.Module(), tf.Module(), keras.layers.Dense
        inner.heads = {"kind": keras.Sequential([dense(3)])}
        module.inner, module.blocks = inner, [dense(5, "tanh"), dense(4, trainable=False)]
        module.scale, module.shift = tf.Variable(1.5), keras.Variable(np.ones(3, "float32"))
        layers = [*module.blocks, inner.heads["kind"]]

        def loss_fn(x, y):
            for layer in layers:
                x = layer(x)
            logits = x * module.scale + module.shift
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))

        def variables():
            return [module.scale, module.shift, *(w for each in layers for w in each.weights)]

        return module, loss_fn, variables

    module, loss_fn, found = make()
    optimizer_for(loss_fn, module, SGD(0.3)).optimize()
    (_, loss_fn, expected), sgd = make(), keras.optimizers.SGD(0.3)
    for batch in batches(DATA):
        with tf.GradientTape() as tape:
            loss = loss_fn(*batch)
        trained = [each for each in expected() if each.trainable]
        sgd.apply(tape.gradient(loss, trained), trained)
    assert_same_variables(found(), expected(), 1e-5)


def test_mistakes_are_refused():
    w, count = tf.Variable(1.0), tf.Variable(0.0, trainable=False)

    def mean(x, y):
        return tf.reduce_mean(w * x)

    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    for loss_fn, variables, method, error, message in [
        (tf.constant(1.0), [w], SGD(), TypeError, "loss_fn must be a function"),
        (mean, [1.0], SGD(), TypeError, "variables must be a tf.Module or"),
        (mean, [tf.Variable(0.0)], SGD(), TrainingError, "none of the variables gets a gradient"),
        (mean, [w], "adam", TypeError, "optim_method must be"),
        (mean, [w], scaled, ValueError, "cannot use a LossScaleOptimizer"),
        (lambda x, y: None, [w], SGD(), TypeError, "loss_fn must return the loss"),
        (lambda x, y: (mean(x, y), {"x": x}), [w], SGD(), ValueError, "'x' is no scalar"),
        (lambda x, y: mean(x, y) * count.assign_add(1), [w], SGD(), TrainingError, "in validation"),
    ]:
        with pytest.raises(error, match=message):
            optimizer_for(loss_fn, variables, method, HELD)
    with tf.Graph().as_default(), pytest.raises(ValueError, match="needs eager mode"):
        optimizer_for(mean, [w], SGD())
