"""After TensorFlow's "Text generation with an RNN"."""

import pathlib

import tensorflow as tf

path = tf.keras.utils.get_file("shakespeare.txt", "https://data.invalid/shakespeare.txt")
text = pathlib.Path(path).read_bytes().decode("utf-8")
vocabulary = sorted(set(text))
print(f"{len(vocabulary)} unique characters")
ids_of = tf.keras.layers.StringLookup(vocabulary=list(vocabulary), mask_token=None)
ids = tf.data.Dataset.from_tensor_slices(ids_of(tf.strings.unicode_split(text, "UTF-8")))
dataset = (
    ids.batch(101, drop_remainder=True).map(lambda s: (s[:-1], s[1:])).shuffle(10000).batch(64)
)


class Writer(tf.keras.Model):
    def __init__(self, size, width, units):
        super().__init__()
        self.embedding = tf.keras.layers.Embedding(size, width)
        self.gru = tf.keras.layers.GRU(units, return_sequences=True)
        self.dense = tf.keras.layers.Dense(size)

    def call(self, inputs, training=False):
        return self.dense(self.gru(self.embedding(inputs), training=training))


model = Writer(len(ids_of.get_vocabulary()), 256, 128)
for inputs, _ in dataset.take(1):
    print(model(inputs).shape, "(batch, steps, vocabulary)")
model.summary()
model.compile(optimizer="adam", loss=tf.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(dataset, epochs=20)
