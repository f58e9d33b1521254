"""A small DCGAN with a step of its own: the generator is trained against the updated critic."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras import layers

NOISE = 64


class GAN(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        halve = {"kernel_size": 4, "strides": 2, "padding": "same", "activation": "leaky_relu"}
        self.generator = keras.Sequential(
            [
                *(
                    keras.Input((NOISE,)),
                    layers.Dense(1024, "relu"),
                    layers.Dense(7 * 7 * 32, "relu"),
                ),
                *(layers.Reshape((7, 7, 32)), layers.Conv2DTranspose(32, **halve)),
                layers.Conv2DTranspose(1, **{**halve, "activation": "sigmoid"}),
            ]
        )
        self.critic = keras.Sequential(
            [
                *(keras.Input((28, 28, 1)), layers.Conv2D(32, **halve), layers.Conv2D(64, **halve)),
                *(layers.Flatten(), layers.Dense(512, "leaky_relu"), layers.Dense(1)),
            ]
        )
        self.seed, self.critic_optimizer = (
            keras.random.SeedGenerator(0),
            keras.optimizers.Adam(2e-4),
        )
        self.built = True
        self.compile(keras.optimizers.Adam(2e-4))

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        real = data[0]

        def fake() -> tf.Tensor:
            return self.generator(keras.random.normal((tf.shape(real)[0], NOISE), seed=self.seed))

        forged = fake()
        with tf.GradientTape() as tape:
            scores = tf.nn.softplus(self.critic(forged)) + tf.nn.softplus(-self.critic(real))
            critic_loss = tf.reduce_mean(scores)
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(critic_loss, weights), weights)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softplus(-self.critic(fake())))
        weights = self.generator.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss, "critic_loss": critic_loss}
