"""A small convolutional network on JPEGs, which are decoded, cropped and flipped in each epoch."""

import io

import numpy as np
from PIL import Image

RECORDS, BATCH = 4096, 128
CONTENDERS, PARTS = ("TFOptimizer", "KerasModel", "PyTorch"), ()  # an estimator has no map
FEATURES, ADAPTED = ["jpeg"], []
STORED, CROPPED, FILTERS, RATE = 72, 64, (16, 32, 64), 0.001


def columns(random, count):
    """Blurred noise, which is redder if the label is 1."""
    labels, jpegs = random.integers(0, 2, count), []
    for label in labels:
        coarse = random.integers(0, 220, (9, 9, 3)) + np.array([20 * label, 0, 0])
        picture = Image.fromarray(coarse.astype(np.uint8)).resize((STORED, STORED))
        picture.save(file := io.BytesIO(), "JPEG")
        jpegs.append(file.getvalue())
    return {"jpeg": jpegs, "label": labels.astype(np.float32)}


def pixels(jpeg, is_training):
    margin = STORED - CROPPED
    top, left, flips = np.random.randint(0, margin, 3) if is_training else (margin // 2,) * 2 + (0,)
    crop = np.asarray(Image.open(io.BytesIO(jpeg)))[top : top + CROPPED, left : left + CROPPED]
    return crop[:, ::-1] if flips % 2 else crop


def mapped(dataset):
    import tensorflow as tf

    def decode(features, label):
        jpeg = tf.reshape(tf.nest.flatten(features)[0], [])
        return tf.io.decode_jpeg(jpeg, 3), label

    def augment(picture, label):
        crop = tf.image.random_crop(picture, (CROPPED, CROPPED, 3))
        return tf.image.random_flip_left_right(crop), label

    def centre(picture, label):
        return tf.image.resize_with_crop_or_pad(picture, CROPPED, CROPPED), label

    return dataset.map(decode).map(augment, training_only=True).map(centre)


def keras_model(lookups):
    import keras

    picture = keras.Input((CROPPED, CROPPED, 3), dtype="uint8")
    hidden = keras.layers.Rescaling(1 / 255)(picture)
    for filters in FILTERS:
        hidden = keras.layers.Conv2D(filters, 3, 2, activation="relu")(hidden)
    logits = keras.layers.Dense(1)(keras.layers.GlobalAveragePooling2D()(hidden))
    return keras.Model(picture, logits), keras.optimizers.Adam(RATE)


def torch_model():
    import torch
    from torch import nn

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            pairs = zip((3, *FILTERS), FILTERS, strict=False)
            self.convolutions = nn.ModuleList(nn.Conv2d(*pair, 3, 2) for pair in pairs)
            self.out = nn.Linear(FILTERS[-1], 1)

        def forward(self, pictures):
            hidden = pictures.permute(0, 3, 1, 2) / 255  # channels stay last in memory
            for convolution in self.convolutions:
                hidden = convolution(hidden).relu()
            return self.out(hidden.mean((2, 3)))

    return Classifier(), lambda own: torch.optim.Adam(own, RATE)


def torch_batches(table, is_training):
    jpegs = table["jpeg"].to_pylist()
    return lambda rows: (np.stack([pixels(jpegs[row], is_training) for row in rows]),)
