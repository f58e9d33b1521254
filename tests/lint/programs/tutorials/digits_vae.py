"""After keras.io's "Variational autoencoder"."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

inputs = keras.Input((28, 28, 1))
x = layers.Dense(16, "relu")(
    layers.Flatten()(layers.Conv2D(32, 3, 2, "same", activation="relu")(inputs))
)
encoder = keras.Model(inputs, [layers.Dense(2)(x), layers.Dense(2)(x)])
decoder = keras.Sequential(
    [
        keras.Input((2,)),
        layers.Dense(14 * 14 * 8, "relu"),
        layers.Reshape((14, 14, 8)),
        layers.Conv2DTranspose(1, 3, 2, "same", activation="sigmoid"),
    ]
)


class VAE(keras.Model):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder, self.tracker = encoder, decoder, keras.metrics.Mean(name="loss")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            mean, log_variance = self.encoder(data)
            z = mean + ops.exp(0.5 * log_variance) * tf.random.normal(tf.shape(mean))
            errors = keras.losses.binary_crossentropy(data, self.decoder(z))
            kl = -0.5 * (1 + log_variance - ops.square(mean) - ops.exp(log_variance))
            loss = ops.mean(ops.sum(errors, axis=(1, 2))) + ops.mean(ops.sum(kl, axis=1))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


(x_train, _), (x_test, _) = keras.datasets.mnist.load_data()
digits = np.expand_dims(np.concatenate([x_train, x_test]), -1).astype("float32") / 255
vae = VAE(encoder, decoder)
vae.compile(optimizer=keras.optimizers.Adam())
vae.fit(digits, epochs=30, batch_size=128)
print(vae.decoder.predict(np.array([[0.5, -0.5]]))[0].reshape(28, 28).mean())
