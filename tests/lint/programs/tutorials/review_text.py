"""After TensorFlow's "Basic text classification"."""

import os
import re
import shutil
import string

import tensorflow as tf
from tensorflow.keras import layers, losses

archive = tf.keras.utils.get_file(
    "reviews", "https://data.invalid/reviews.tar.gz", untar=True, cache_dir="."
)
folder = os.path.join(os.path.dirname(archive), "reviews", "train")
with open(os.path.join(folder, "pos/1181_9.txt")) as file:
    print(file.read())
shutil.rmtree(os.path.join(folder, "unsup"))
raw = tf.keras.utils.text_dataset_from_directory(
    "reviews/train", batch_size=32, validation_split=0.2, subset="training", seed=42
)


def standardize(text):
    text = tf.strings.regex_replace(tf.strings.lower(text), "<br />", " ")
    return tf.strings.regex_replace(text, f"[{re.escape(string.punctuation)}]", "")


vectorize = layers.TextVectorization(
    standardize=standardize, max_tokens=10000, output_sequence_length=250
)
vectorize.adapt(raw.map(lambda x, y: x))
print("1287 is", vectorize.get_vocabulary()[1287])
train = raw.map(lambda text, label: (vectorize(tf.expand_dims(text, -1)), label)).cache()
model = tf.keras.Sequential(
    [
        layers.Embedding(10000, 16),
        layers.Dropout(0.2),
        layers.GlobalAveragePooling1D(),
        layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(
    loss=losses.BinaryCrossentropy(),
    optimizer="adam",
    metrics=[tf.metrics.BinaryAccuracy(threshold=0.5)],
)
model.fit(train, epochs=10)
