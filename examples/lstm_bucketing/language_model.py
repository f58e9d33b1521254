"""An LSTM that predicts each word from those before it."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

WIDTH = 128


def next_word_logits(tokens: tf.Tensor, words: int) -> tf.Tensor:
    """``[N, T]`` word ids to ``[N, T, words]``."""

    def dense(name: str, inputs: tf.Tensor, width: int) -> tf.Tensor:
        kernel = tf.get_variable(f"{name}/kernel", [WIDTH, width])
        bias = tf.get_variable(f"{name}/bias", [width], initializer=tf.zeros_initializer())
        return tf.tensordot(inputs, kernel, 1) + bias

    recurrent = tf.get_variable("lstm/recurrent", [WIDTH, 4 * WIDTH])

    def step(state: tuple[tf.Tensor, tf.Tensor], inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        output, cell = state
        write, forget, read, candidate = tf.split(inputs + output @ recurrent, 4, axis=1)
        cell = tf.sigmoid(forget + 1) * cell + tf.sigmoid(write) * tf.tanh(candidate)
        return tf.sigmoid(read) * tf.tanh(cell), cell

    table = tf.get_variable("embedding", [words, WIDTH], initializer=tf.random_normal_initializer())
    by_time = dense("lstm", tf.gather(table, tf.transpose(tokens)), 4 * WIDTH)
    start = tf.zeros([tf.shape(tokens)[0], WIDTH])
    outputs, _ = tf.scan(step, by_time, (start, start))
    return dense("logits", tf.transpose(outputs, [1, 0, 2]), words)


def masked_loss(tokens: tf.Tensor, lengths: tf.Tensor, words: int) -> tf.Tensor:
    """The mean cross-entropy over the real words of padded sentences."""
    targets = tokens[:, 1:]
    is_real = tf.sequence_mask(lengths - 1, tf.shape(targets)[1], tf.float32)
    logits = next_word_logits(tokens[:, :-1], words)
    return tf.losses.sparse_softmax_cross_entropy(targets, logits, weights=is_real)
