import tfspark.compat  # noqa: F401

import numpy as np
import tensorflow.compat.v1 as tf
from bigdl.dataset import mnist
from zoo.common.nncontext import *
from zoo.pipeline.api.keras.metrics import SparseCategoricalAccuracy
from zoo.pipeline.api.keras.optimizers import Adam
from zoo.tfpark import *
from zoo.util.triggers import MaxEpoch

sc = init_nncontext("rows of digits")
(x, y), (held_x, held_y) = (
    (images[..., 0].astype(np.float32) / 255, labels.astype(np.int32))
    for images, labels in (mnist.read_data_sets("mnist", part) for part in ("train", "test"))
)
dataset = TFDataset.from_ndarrays((x, y), batch_size=40, val_tensors=(held_x, held_y))
rows, labels = dataset.tensors
training = tf.placeholder_with_default(False, [])
_, state = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(48), rows, dtype=tf.float32)
logits = tf.layers.dense(tf.layers.batch_normalization(state, momentum=0.5, training=training), 10)
loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)

# The order of release 0.6, in which val_outputs came fourth.
optimizer = TFOptimizer.from_loss(
    loss,
    Adam(lr=0.02),
    None,
    [logits],
    [labels],
    SparseCategoricalAccuracy(),
    tensor_with_value={training: [True, False]},
    clip_norm=5.0,
)
optimizer.estimator.set_tensorboard("logs", "rnn")
optimizer.optimize(MaxEpoch(max=6))
tag = "bigdl_metric_0 SparseCategoricalAccuracy"
print("validated", optimizer.estimator.get_validation_summary(tag)[-1][1])
print("in_session", np.mean(optimizer.sess.run(logits, {rows: held_x}).argmax(1) == held_y))

model = tf.keras.Sequential(
    [
        tf.keras.layers.Flatten(input_shape=(28, 28)),
        tf.keras.layers.BatchNormalization(momentum=0.5),
        tf.keras.layers.Dense(10, "softmax", kernel_regularizer="l2"),
    ]
)
model.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["accuracy"])
wrapped = KerasModel(model)
wrapped.fit(TFDataset.from_ndarrays((x, y), batch_size=20), epochs=4)
for name, distributed in (("keras", True), ("local_keras", False)):
    results = wrapped.evaluate(held_x, held_y, distributed=distributed)
    print(f"{name}_loss", results.pop("loss"))
    print(name, *results.values())
