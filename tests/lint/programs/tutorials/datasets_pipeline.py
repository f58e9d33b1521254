"""After TensorFlow Datasets's "Training a neural network on MNIST with Keras"."""

import tensorflow as tf
import tensorflow_datasets as tfds

(train, test), info = tfds.load(
    "mnist", split=["train", "test"], as_supervised=True, with_info=True
)


def normalize(image, label):
    return tf.cast(image, tf.float32) / 255.0, label


train = train.map(normalize).cache().shuffle(info.splits["train"].num_examples).batch(128)
test = test.map(normalize).batch(128)
model = tf.keras.models.Sequential(
    [
        tf.keras.layers.Flatten(input_shape=(28, 28)),
        tf.keras.layers.Dense(128, activation="relu"),
        tf.keras.layers.Dense(info.features["label"].num_classes),
    ]
)
model.compile(
    optimizer=tf.keras.optimizers.Adam(0.001),
    loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
)
model.fit(train, epochs=6, validation_data=test)
