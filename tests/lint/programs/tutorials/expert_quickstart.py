"""After TensorFlow's "Quickstart for experts"."""

import tensorflow as tf
from tensorflow.keras.layers import Conv2D, Dense, Flatten

(x_train, y_train), _ = tf.keras.datasets.fashion_mnist.load_data()
x_train = (x_train / 255.0)[..., tf.newaxis].astype("float32")
batches = tf.data.Dataset.from_tensor_slices((x_train, y_train)).shuffle(10000).batch(32)


class Net(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.flatten = Conv2D(32, 3, activation="relu"), Flatten()
        self.hidden, self.out = Dense(128, activation="relu"), Dense(10)

    def call(self, x):
        return self.out(self.hidden(self.flatten(self.conv(x))))


model, optimizer = Net(), tf.keras.optimizers.Adam()
loss_of = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
accuracy = tf.keras.metrics.SparseCategoricalAccuracy()


@tf.function
def train_step(images, labels):
    with tf.GradientTape() as tape:
        predictions = model(images, training=True)
        loss = loss_of(labels, predictions)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    accuracy(labels, predictions)


for epoch in range(5):
    accuracy.reset_state()
    for images, labels in batches:
        train_step(images, labels)
    print(f"Epoch {epoch + 1}, accuracy {accuracy.result() * 100:0.2f}")
