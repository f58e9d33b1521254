"""Short scripts with one mistake each, written ``<<wrong||right>>``. They are model-labelled."""

import re
import textwrap
from typing import NamedTuple

_CHOICE = re.compile(r"<<(.*?)\|\|(.*?)>>")

DATA = """\
import numpy as np
rng = np.random.default_rng(0)
x, images = rng.random((22, 4), "float32"), rng.random((22, 6, 6, 1), "float32")
series, ids = rng.random((22, 5, 4), "float32"), np.arange(22) % 3
onehot, target, flag = np.eye(3, dtype="float32")[ids], x.sum(1), (ids == 0).astype("float32")
"""
KERAS = DATA + "import keras, tensorflow as tf\nfrom keras import layers, ops\n"
LEGACY = DATA + "import tensorflow as tf, tf_keras as keras\nfrom tf_keras import layers\n"
SESSION = (
    DATA
    + """\
import tensorflow.compat.v1 as tf
tf.disable_eager_execution()
def dense(t, units):
    return t @ tf.Variable(tf.random_normal([int(t.shape[-1]), units]))
def train(loss, feeds):
    step = tf.train.AdamOptimizer().minimize(loss)
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    session.run(step, feeds)
    return session
"""
)


class Mistake(NamedTuple):
    name: str
    code: str
    severity: str
    text: str
    is_fixed: bool  # --fix corrects it

    @property
    def wrong(self):
        return _CHOICE.sub(r"\1", self.text)

    @property
    def right(self):
        return _CHOICE.sub(r"\2", self.text)

    @property
    def line(self):
        """The line that is marked ``# here``, or else the line of the mistake."""
        mark = "# here" if "# here" in self.text else "<<"
        return self.text[: self.text.index(mark)].count("\n") + 1


MISTAKES = []


def mistake(name, due, header, body, is_fixed=False):
    severity, code = due.split()
    MISTAKES.append(Mistake(name, code, severity, header + textwrap.dedent(body), is_fixed))


mistake("one_hot_for_sparse_loss", "error label-encoding", KERAS, """
    model = keras.Sequential([layers.Dense(3, "softmax")])
    model.compile("adam", keras.losses.<<SparseC||C>>ategoricalCrossentropy())
    model.fit(tf.data.Dataset.from_tensor_slices((x, onehot)).batch(8), verbose=0)
    """, is_fixed=True)  # fmt: skip
mistake("validation_labels_not_one_hot", "error label-encoding", KERAS, """
    model = keras.Sequential([layers.Dense(3, "softmax")])
    model.compile("adam", "categorical_crossentropy")  # here
    model.fit(x, onehot, validation_data=(x, <<ids||onehot>>), verbose=0)
    """)  # fmt: skip
mistake("labels_count_from_one", "error id-out-of-range", KERAS, """
    model = keras.Sequential([
        layers.Dense(8, "relu"),
        layers.Dense(<<3||4>>, "softmax"),
    ])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, ids + 1, batch_size=4, verbose=0)
    """)  # fmt: skip
mistake("embedding_one_row_short", "error id-out-of-range", KERAS, """
    model = keras.Sequential([
        layers.Embedding(<<2||3>>, 4),
        layers.Flatten(),
        layers.Dense(1),
    ])
    model.compile("adam", "mse")
    model.train_on_batch(ids[:, None], target)
    """)  # fmt: skip
mistake("softmax_with_from_logits", "warning squashed-logits", KERAS, """
    model = keras.Sequential([layers.Dense(3, "softmax")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=<<True||False>>)
    model.compile("adam", loss)
    model.evaluate(x, ids, verbose=0)
    """)  # fmt: skip
mistake("raw_scores_without_from_logits", "warning logits-as-probabilities", KERAS, """
    model = keras.Sequential([layers.Dense(1)])
    model.compile("adam", <<"binary_crossentropy"||keras.losses.BinaryCrossentropy(True)>>)
    model.fit(x, flag, verbose=0)
    """)  # fmt: skip
mistake("relu_before_cross_entropy", "warning logits-as-probabilities", KERAS, """
    model = keras.Sequential([layers.Dense(3, <<"relu"||"softmax">>)])
    model.compile("adam", "categorical_crossentropy")  # here
    model.fit(x, onehot, verbose=0)
    """)  # fmt: skip
mistake("sigmoids_for_one_class_of_three", "warning activation-mismatch", KERAS, """
    inputs = keras.Input((4,))
    outputs = layers.Activation(<<"sigmoid"||"softmax">>)(layers.Dense(3)(inputs))
    model = keras.Model(inputs, outputs)
    model.compile("adam", "categorical_crossentropy")
    model.fit(x, onehot, verbose=0)
    """)  # fmt: skip
mistake("too_few_units", "error logits-labels-classes", KERAS, """
    model = keras.Sequential([layers.Dense(8)])
    model.add(layers.Dense(<<2||3>>, "softmax"))
    model.compile("adam", "categorical_crossentropy")
    model.fit(x, onehot, verbose=0)
    """)  # fmt: skip
mistake("no_flatten", "error logits-labels-rank", KERAS, """
    model = keras.Sequential([layers.Conv2D(2, 3)<<||, layers.Flatten()>>])
    model.add(layers.Dense(3, "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy")  # here
    model.fit(images, ids, verbose=0)
    """)  # fmt: skip
mistake("every_step_returned", "warning target-broadcast", KERAS, """
    model = keras.Sequential([layers.GRU(2, return_sequences=<<True||False>>), layers.Dense(1)])
    model.compile("adam", "mse")  # here
    model.fit(series, target[:, None], verbose=0)
    """)  # fmt: skip
mistake("own_loss_broadcasts", "error cross-record-broadcast", KERAS, """
    def squared(y_true, y_pred):
        return ops.square(y_true<<[:, 0]||>> - y_pred)
    model = keras.Sequential([layers.Dense(1)])
    model.compile("adam", squared)
    model.fit(x, target[:, None], verbose=0)
    """, is_fixed=True)  # fmt: skip
mistake("own_metric_broadcasts", "warning cross-record-broadcast", KERAS, """
    def hits(y_true, y_pred):
        return ops.equal(ops.cast(y_true<<||[:, 0]>>, "int32"), ops.argmax(y_pred, -1))
    model = keras.Sequential([layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=[hits])
    model.fit(x, ids[:, None], verbose=0)
    """)  # fmt: skip
mistake("binary_accuracy_on_class_ids", "warning target-broadcast", KERAS, """
    model = keras.Sequential([layers.Dense(3, "softmax")])
    metric = keras.metrics.<<Binary||SparseCategorical>>Accuracy()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=[metric])  # here
    model.fit(x, ids[:, None], verbose=0)
    """)  # fmt: skip
mistake("categorical_accuracy_on_class_ids", "warning single-class", KERAS, """
    model = keras.Sequential([layers.Dense(3, "softmax")])
    name = "<<||sparse_>>categorical_accuracy"
    model.compile("adam", "sparse_categorical_crossentropy", metrics=[name])  # here
    model.fit(x, ids[:, None], verbose=0)
    """)  # fmt: skip
mistake("softmax_layer_over_the_batch", "warning softmax-axis", KERAS, """
    model = keras.Sequential([
        layers.Dense(3),
        layers.Softmax(axis=<<0||-1>>),
    ])
    model.compile("adam", "categorical_crossentropy")
    model.fit(x, onehot, verbose=0)
    """)  # fmt: skip
mistake("reshape_layer_as_transpose", "warning reshape-as-transpose", KERAS, """
    model = keras.Sequential([
        layers.<<Reshape((4, 5))||Permute((2, 1))>>,
        layers.Conv1D(2, 2), layers.Flatten(), layers.Dense(1),
    ])
    model.compile("adam", "mse")
    model.fit(series, target, verbose=0)
    """)  # fmt: skip
mistake("data_of_another_width", "error build-error", KERAS, """
    model = keras.Sequential([keras.Input((<<5||4>>,)), layers.Dense(1)])  # here
    model.compile("adam", "mse")
    model.fit(x, target, verbose=0)
    """)  # fmt: skip
mistake("short_batch_of_a_dataset", "error fixed-batch-size", KERAS, """
    class Flat(layers.Layer):
        def call(self, t):
            return tf.reshape(t, [<<8||-1>>, 36])
    model = keras.Sequential([Flat(), layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(tf.data.Dataset.from_tensor_slices((images, target)).batch(8), verbose=0)
    """, is_fixed=True)  # fmt: skip
mistake("noise_for_a_pair_of_inputs", "error fixed-batch-size", KERAS, """
    class Sampling(layers.Layer):
        def call(self, inputs):
            mean, scale = inputs
            return mean + scale * tf.random.normal((<<8||tf.shape(mean)[0]>>, 4))
    inputs = keras.Input((4,))
    model = keras.Model(inputs, Sampling()([layers.Dense(4)(inputs), inputs]))
    model.compile("adam", "mse")
    model.fit(x, x, batch_size=8, verbose=0)
    """, is_fixed=True)  # fmt: skip
mistake("wide_head_on_single_records", "warning target-broadcast", KERAS, """
    model = keras.Sequential([layers.Dense(<<4||1>>)])
    model.compile("adam", "mse")  # here
    model.fit(x[:3], target[:3, None], batch_size=1, verbose=0)
    """)  # fmt: skip
mistake("broadcast_before_a_refused_loss", "error cross-record-broadcast", KERAS, """
    class Biased(keras.Sequential):
        def call(self, t):
            return ops.sum(t, 1<<||, keepdims=True>>) + super().call(t)
    model = Biased([layers.Dense(1)])
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    model.fit(x, flag, verbose=0)
    """, is_fixed=True)  # fmt: skip
mistake("one_output_for_all_steps", "error shape-mismatch", KERAS, """
    model = keras.Sequential([layers.<<GlobalMaxPooling1D||Identity>>(), layers.Dense(4)])
    model.compile("adam", keras.losses.CategoricalCrossentropy(from_logits=True))  # here
    model.fit(series, np.eye(4)[series.argmax(2)], verbose=0)
    """)  # fmt: skip
mistake("precision_on_class_ids", "error label-encoding", KERAS, """
    model = keras.Sequential([layers.Dense(3, "softmax")])
    metric = keras.metrics.<<Precision||SparseCategoricalAccuracy>>()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=[metric])  # here
    model.fit(x, ids[:, None], verbose=0)
    """)  # fmt: skip
mistake("legacy_softmax_on_one_unit", "error single-class", LEGACY, """
    model = keras.Sequential([layers.Dense(1, activation=<<'softmax'||'sigmoid'>>)])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    model.fit(x, flag, validation_split=0.2, verbose=0)
    """, is_fixed=True)  # fmt: skip

mistake("session_column_minus_vector", "error cross-record-broadcast", SESSION, """
    a, b = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32)
    loss = tf.reduce_mean(tf.square(dense(a, 1)<<||[:, 0]>> - b))
    train(loss, {a: x, b: target})
    """, is_fixed=True)  # fmt: skip
mistake("session_iterator", "error cross-record-broadcast", SESSION, """
    data = tf.data.Dataset.from_tensor_slices((x, target)).batch(8)
    a, b = tf.data.make_one_shot_iterator(data).get_next()
    train(tf.reduce_mean(tf.abs(b - dense(a, 1)<<||[:, 0]>>)), None)
    """, is_fixed=True)  # fmt: skip
mistake("session_short_last_batch", "error fixed-batch-size", SESSION, """
    a, b = tf.placeholder(tf.float32, [None, 6, 6, 1]), tf.placeholder(tf.int32, [None])
    flat = tf.reshape(a, [<<8||-1>>, 36])
    loss = tf.losses.sparse_softmax_cross_entropy(b, dense(flat, 3))
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    with tf.Session():
        tf.global_variables_initializer().run()
        for at in range(0, 22, 8):
            step.run({a: images[at : at + 8], b: ids[at : at + 8]})
    """, is_fixed=True)  # fmt: skip
mistake("session_feed_of_another_shape", "error build-error", SESSION, """
    a, b = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None, 1])
    step = tf.train.AdamOptimizer().minimize(tf.losses.mean_squared_error(b, dense(a, 1)))
    session = tf.InteractiveSession()
    session.run(tf.global_variables_initializer())
    session.run(step, feed_dict={a: x, b: target<<||[:, None]>>})
    """)  # fmt: skip
mistake("session_rate_not_fed", "error unfed-placeholder", SESSION, """
    a, b = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.int32, [None])
    rate = tf.placeholder(tf.float32, [])  # here
    loss = tf.losses.sparse_softmax_cross_entropy(b, dense(tf.nn.dropout(a, rate=rate), 3))
    train(loss, {a: x, b: ids<<||, rate: 0.1>>})
    """)  # fmt: skip
mistake("session_accuracy_broadcasts", "warning cross-record-broadcast", SESSION, """
    a, b = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.int64, [None, 1])
    logits = dense(a, 3)
    hits = tf.equal(tf.argmax(logits, 1), b<<||[:, 0]>>)
    session = train(tf.losses.sparse_softmax_cross_entropy(b, logits), {a: x, b: ids[:, None]})
    session.run(tf.reduce_mean(tf.cast(hits, tf.float32)), {a: x, b: ids[:, None]})
    """)  # fmt: skip
mistake("session_swapped_so_that_nothing_trains", "error swapped-arguments", SESSION, """
    a, b = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None, 3])
    loss = tf.losses.softmax_cross_entropy(<<dense(a, 3), b||b, dense(a, 3)>>)
    train(loss, {a: x, b: onehot})
    """)  # fmt: skip
mistake("session_label_that_only_a_kernel_sees", "error build-error", SESSION, """
    a, b = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.int32, [None])
    loss = tf.losses.sparse_softmax_cross_entropy(b * b, dense(a, <<3||5>>))
    step = tf.train.AdamOptimizer().minimize(loss)
    with tf.train.MonitoredSession() as session:
        session.run(step, {a: x, b: ids})  # here
    """)  # fmt: skip
mistake("session_gradients_fetched_and_fed", "error cross-record-broadcast", SESSION, """
    a, b = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None])
    w, total = tf.Variable(tf.zeros([4, 1])), tf.placeholder(tf.float32, [4, 1])
    (gradient,) = tf.gradients(tf.square(tf.matmul(a, w)<<||[:, 0]>> - b), w)
    step = tf.train.AdamOptimizer().apply_gradients([(total, w)])
    with tf.train.MonitoredSession() as session:
        session.run(step, {total: session.run(gradient, {a: x, b: target})})
    """, is_fixed=True)  # fmt: skip
mistake("session_update_by_hand", "warning over-batch-axis", SESSION, """
    a, b = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32)
    w = tf.Variable(tf.zeros([4, 3]))
    p = tf.nn.softmax(tf.matmul(a, w), <<0||1>>)
    step = w.assign_sub(0.1 * tf.gradients(-tf.reduce_sum(b * tf.log(p)), w)[0])
    with tf.train.MonitoredSession() as session:
        session.run(step, {a: x, b: onehot})
    """)  # fmt: skip

mistake("tape_column_minus_vector", "error cross-record-broadcast", KERAS, """
    model, optimizer = keras.Sequential([layers.Dense(1)]), keras.optimizers.SGD()
    for a, b in tf.data.Dataset.from_tensor_slices((x, target)).batch(8):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(a)<<||[:, 0]>> - b) ** 2)
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)
    """, is_fixed=True)  # fmt: skip
mistake("traced_tape_softmax_on_one_unit", "warning single-class", KERAS, """
    model = keras.Sequential([layers.Dense(1, <<"softmax"||"sigmoid">>)])
    @tf.function
    def step(a, b):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(a) - b))
        return tape.gradient(loss, model.weights)
    step(x, flag[:, None])
    """)  # fmt: skip
mistake("tape_swapped_arguments", "warning swapped-arguments", KERAS, """
    model = keras.Sequential([layers.Dense(3, "softmax")])
    loss_of = keras.losses.categorical_crossentropy
    with tf.GradientTape() as tape:
        loss = loss_of(<<model(x), onehot||onehot, model(x)>>)
    tape.gradient(loss, model.weights)
    """)  # fmt: skip
mistake("tape_features_shuffled", "warning batch-scrambled", KERAS, """
    w = tf.Variable(tf.zeros([4, 3]))
    @tf.function
    def step(a, b):
        a = <<tf.random.shuffle(a)||a>>
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(b, a @ w)
        w.assign_sub(tape.gradient(loss, w))
    step(x, ids)
    """)  # fmt: skip
mistake("tape_flatten_size", "error flatten-size", KERAS, """
    head = layers.Dense(3)
    with tf.GradientTape() as tape:
        flat = tf.reshape(tf.nn.max_pool(images, 2, 2, "SAME"), [-1, <<3||9>>])
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(ids, head(flat))
    tape.gradient(loss, head.weights)
    """, is_fixed=True)  # fmt: skip
mistake("tape_argmax_before_the_loss", "error no-gradient", KERAS, """
    head = layers.Dense(3)
    with tf.GradientTape() as tape:
        guess = <<tf.one_hot(tf.argmax(head(x), 1), 3)||tf.nn.softmax(head(x))>>
        loss = tf.reduce_mean(tf.square(guess - onehot))
    tape.gradient(loss, head.weights)
    """)  # fmt: skip
mistake("tape_softmax_with_from_logits", "warning squashed-logits", KERAS, """
    model = keras.Sequential([layers.Dense(3, "softmax")])
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=<<True||False>>)
    with tf.GradientTape() as tape:
        loss = loss_of(ids, model(x))
    tape.gradient(loss, model.weights)
    """)  # fmt: skip
mistake("traced_tape_ids_for_a_dense_loss", "error label-encoding", KERAS, """
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")])
    loss_of = keras.losses.<<||Sparse>>CategoricalCrossentropy()
    @tf.function
    def step(a, b):
        with tf.GradientTape() as tape:
            loss = loss_of(b, model(a))
        return tape.gradient(loss, model.weights)
    step(x, ids)
    """, is_fixed=True)  # fmt: skip
mistake("tape_raw_scores_against_ones", "warning logits-as-probabilities", KERAS, """
    judge, loss_of = layers.Dense(1), keras.losses.BinaryCrossentropy(<<||from_logits=True>>)
    with tf.GradientTape() as tape:
        loss = loss_of(tf.ones([22, 1]), judge(x))  # here
    tape.gradient(loss, judge.weights)
    """)  # fmt: skip
mistake("function_under_an_eager_tape", "error cross-record-broadcast", KERAS, """
    w = tf.Variable(tf.zeros([4, 1]))
    @tf.function
    def squared_error(a, b):
        return tf.reduce_mean(tf.square(tf.matmul(a, w)<<||[:, 0]>> - b))
    with tf.GradientTape() as tape:
        loss = squared_error(x, target)
    tape.gradient(loss, w)
    """, is_fixed=True)  # fmt: skip
mistake("accuracy_on_logits", "warning logits-as-probabilities", KERAS, """
    model, loss = keras.Sequential([layers.Dense(1)]), keras.losses.BinaryCrossentropy(True)
    model.compile("adam", loss, metrics=[keras.metrics.BinaryAccuracy(<<||threshold=0.0>>)])
    model.fit(x, flag, verbose=0)
    """)  # fmt: skip
mistake("tape_mask_on_a_reduced_loss", "warning batch-reduced-early", KERAS, """
    net, loss_of = layers.Dense(1), keras.losses.MeanSquaredError(<<||reduction=None>>)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(loss_of(target[:, None], net(x)) * flag)  # here
    tape.gradient(loss, net.weights)
    """)  # fmt: skip
