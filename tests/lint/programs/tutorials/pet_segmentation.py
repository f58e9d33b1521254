"""After keras.io's "Image segmentation with a U-Net-like architecture"."""

import os
import random

import keras
import tensorflow as tf
from keras import layers

size = (160, 160)
pictures = sorted(
    os.path.join("images", name) for name in os.listdir("images") if name.endswith(".jpg")
)
masks = sorted(
    os.path.join("trimaps", name) for name in os.listdir("trimaps") if not name.startswith(".")
)
for picture, mask in zip(pictures[:10], masks[:10], strict=True):
    print(picture, "|", mask)


def dataset(pictures, masks):
    def load(picture, mask):
        x = tf.image.resize(tf.io.decode_png(tf.io.read_file(picture), channels=3), size)
        y = tf.image.resize(tf.io.decode_png(tf.io.read_file(mask), channels=1), size, "nearest")
        return x / 255, y - 1

    return tf.data.Dataset.from_tensor_slices((pictures, masks)).map(load).batch(32)


inputs = keras.Input((*size, 3))
skip = layers.Conv2D(32, 3, strides=2, padding="same", activation="relu")(inputs)
x = layers.MaxPooling2D(3, 2, padding="same")(layers.SeparableConv2D(64, 3, padding="same")(skip))
x = layers.UpSampling2D(2)(layers.Conv2DTranspose(32, 3, padding="same")(x))
x = layers.UpSampling2D(2)(layers.add([x, skip]))
model = keras.Model(inputs, layers.Conv2D(3, 3, activation="softmax", padding="same")(x))
random.Random(1337).shuffle(pictures)
random.Random(1337).shuffle(masks)
model.compile(keras.optimizers.Adam(1e-4), loss="sparse_categorical_crossentropy")
model.fit(
    dataset(pictures[:-1000], masks[:-1000]),
    epochs=50,
    validation_data=dataset(pictures[-1000:], masks[-1000:]),
)
