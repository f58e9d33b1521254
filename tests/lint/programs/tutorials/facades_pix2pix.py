"""After TensorFlow's "pix2pix", with a training loop of its own over downloaded pictures."""

import pathlib

import tensorflow as tf
from tensorflow.keras import layers

folder = pathlib.Path(
    tf.keras.utils.get_file(origin="https://data.invalid/facades.tar.gz", extract=True)
)


def load(name):
    image = tf.cast(tf.io.decode_jpeg(tf.io.read_file(name)), tf.float32) / 127.5 - 1
    return image[:, 256:], image[:, :256]


train = tf.data.Dataset.list_files(str(folder / "train/*.jpg")).map(load).batch(1)
generator = tf.keras.Sequential(
    [
        layers.Input([256, 256, 3]),
        layers.Conv2D(8, 4, 2, "same", activation="relu"),
        layers.Conv2DTranspose(3, 4, 2, "same", activation="tanh"),
    ]
)
pair = [layers.Input([256, 256, 3]), layers.Input([256, 256, 3])]
critic = tf.keras.Model(
    pair, layers.Conv2D(1, 4)(layers.Conv2D(8, 4, 2, activation="relu")(layers.concatenate(pair)))
)
xent = tf.keras.losses.BinaryCrossentropy(from_logits=True)
optimizers = [tf.keras.optimizers.Adam(2e-4, beta_1=0.5) for _ in range(2)]


@tf.function
def train_step(source, target):
    with tf.GradientTape() as first, tf.GradientTape() as second:
        made = generator(source, training=True)
        real, fake = critic([source, target]), critic([source, made])
        fooling = xent(tf.ones_like(fake), fake) + 100 * tf.reduce_mean(tf.abs(target - made))
        telling = xent(tf.ones_like(real), real) + xent(tf.zeros_like(fake), fake)
    optimizers[0].apply(
        first.gradient(fooling, generator.trainable_variables), generator.trainable_variables
    )
    optimizers[1].apply(
        second.gradient(telling, critic.trainable_variables), critic.trainable_variables
    )


for _step, (source, target) in train.repeat().take(40000).enumerate():
    train_step(source, target)
