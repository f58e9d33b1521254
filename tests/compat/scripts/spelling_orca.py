import tfspark.compat  # noqa: F401

import numpy as np
import tensorflow.compat.v1 as tf
from bigdl.dataset import mnist
from pyspark.ml.linalg import DenseVector
from zoo.orca import OrcaContext, init_orca_context, stop_orca_context
from zoo.orca.learn.tf.estimator import Estimator

init_orca_context(cluster_mode="local", cores=2)
(x, y), (held_x, held_y) = (
    (images.astype(np.float32) / 255, labels.astype(np.int32))
    for images, labels in (mnist.read_data_sets("mnist", part) for part in ("train", "test"))
)
rows = [
    (DenseVector(image.ravel()), int(label)) for image, label in zip(held_x, held_y, strict=True)
]
held = OrcaContext.get_spark_session().createDataFrame(rows, ["image", "label"])

images, labels = tf.placeholder(tf.float32, (None, 28, 28, 1)), tf.placeholder(tf.int32, (None,))
logits = tf.layers.dense(tf.layers.flatten(images), 10)
right = tf.equal(tf.argmax(logits, 1, output_type=tf.int32), labels)
estimator = Estimator.from_graph(
    inputs=images,
    outputs=logits,
    labels=labels,
    loss=tf.losses.sparse_softmax_cross_entropy(labels, logits),
    optimizer=tf.train.AdamOptimizer(0.01),
    metrics={"acc": tf.reduce_mean(tf.cast(right, tf.float32))},
    clip_norm=5.0,
)
training = tf.data.Dataset.from_tensor_slices((x, y))
validation = tf.data.Dataset.from_tensor_slices((held_x, held_y))
estimator.set_tensorboard("logs", "orca")
for _ in range(2):
    estimator.fit(data=training, batch_size=40, epochs=2, validation_data=validation)
step, accuracy, _ = estimator.get_validation_summary("acc")[-1]
print("steps", step)
print("validated", accuracy)
print("evaluated", estimator.evaluate(held, feature_cols=["image"], label_cols=["label"])["acc"])
scored = estimator.predict(held, feature_cols=["image"]).collect()
print("predicted", np.mean([np.argmax(row.prediction) == row.label for row in scored]))
estimator.save_tf_checkpoint("saved/model")

layers = tf.keras.layers
model = tf.keras.Sequential([layers.Flatten(input_shape=(28, 28, 1)), layers.Dense(10, "softmax")])
model.compile(tf.train.AdamOptimizer(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
estimator = Estimator.from_keras(keras_model=model)
estimator.fit(data=training, batch_size=40, epochs=3)
print("keras", estimator.evaluate(validation)["acc"])
print("local_keras", np.mean(model.predict(held_x).argmax(1) == held_y))
stop_orca_context()
