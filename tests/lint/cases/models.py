"""Correct models of the usual architectures, built the usual ways."""

import keras
import tensorflow.compat.v1 as tf
import tf_keras
import tf_slim as slim
from tf_keras.src.layers.rnn import legacy_cells as cells

from .blocks import (
    conv,
    dense,
    embed,
    floats,
    mse,
    sigmoid_xent,
    xent,
)
from .registry import f32, i32, sound


@sound(tokens=i32(None))
def transformer_language_model(tokens):
    x = embed(tokens[:, :-1], 8)
    rows, steps = tf.shape(x)[0], tf.shape(x)[1]
    x += tf.get_variable("positions", [16, 8])[:steps]
    q, k, v = (
        tf.transpose(tf.reshape(dense(x, 8, name), [rows, steps, 2, 4]), [0, 2, 1, 3])
        for name in "qkv"
    )
    future = 1 - tf.linalg.band_part(tf.ones([steps, steps]), -1, 0)
    mixed = tf.matmul(tf.nn.softmax(tf.matmul(q, k, transpose_b=True) - 1e9 * future), v)
    x += tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [rows, steps, 8])
    mask = floats(tokens[:, 1:] > 0)
    return tf.losses.sparse_softmax_cross_entropy(tokens[:, 1:], dense(x, 3), mask)


@sound(x=f32(5, 8), mask=f32(5), y=i32())
def heads_stacked_on_the_batch_axis(x, mask, y):
    q, k, v = (tf.concat(tf.split(dense(x, 8, name), 2, 2), 0) for name in "qkv")
    scores = tf.matmul(q, tf.transpose(k, [0, 2, 1])) + tf.tile(mask, [2, 1])[:, None]
    mixed = tf.concat(tf.split(tf.matmul(tf.nn.softmax(scores), v), 2, 0), 2)
    return xent(y, dense(mixed[:, 0], 3))


@sound(x=f32(None, 4), length=i32(), y=i32())
def bidirectional_lstm(x, length, y):
    forward, backward = cells.LSTMCell(3), cells.LSTMCell(3)
    _, states = tf.nn.bidirectional_dynamic_rnn(forward, backward, x, length, dtype=tf.float32)
    return xent(y, dense(tf.concat([state.h for state in states], 1), 3))


@sound(source=i32(None), target=i32(None))
def keras_encoder_decoder(source, target):
    memory, state = tf_keras.layers.GRU(4, return_sequences=True, return_state=True)(embed(source))
    decoder = tf_keras.layers.GRU(4, return_sequences=True)
    outputs = decoder(embed(target[:, :-1], 4, "target"), initial_state=state)
    outputs += tf_keras.layers.AdditiveAttention()([outputs, memory])
    loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return loss(target[:, 1:], tf_keras.layers.Dense(3)(outputs))


@sound(x=f32(5, 4), y=f32(3))
def keras_layers(x, y):
    layers = tf_keras.layers
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x))
    x = layers.TimeDistributed(layers.Dense(4, "relu"))(layers.Masking()(x))
    x = layers.Dropout(0.1)(layers.Bidirectional(layers.LSTM(3))(x), training=True)
    p = layers.Dense(3, "softmax")(layers.BatchNormalization()(x, training=True))
    return tf_keras.losses.CategoricalCrossentropy(label_smoothing=0.1)(y, p)


@sound(x=f32(4), y=f32(1), weight=f32())
def every_keras_loss_for_one_output(x, y, weight):
    score = dense(x, 1)
    p, losses = tf.identity(tf.sigmoid(score)) * 1.0, tf_keras.losses
    on_scores = [losses.Hinge(), losses.Huber(), losses.LogCosh(), losses.MeanAbsoluteError()]
    on_scores += [losses.BinaryCrossentropy(from_logits=True)]
    on_probabilities = [losses.BinaryCrossentropy(), losses.BinaryFocalCrossentropy()]
    on_probabilities += [losses.KLDivergence(), losses.Poisson()]
    terms = [loss(y, score, weight) for loss in on_scores]
    return tf.add_n(terms + [loss(y, p, weight) for loss in on_probabilities])


@sound(x=f32(4), y=f32(3), weight=f32(1))
def every_tf_loss(x, y, weight):
    score = dense(x, 3)
    tf.losses.absolute_difference(y, score, weight)
    tf.losses.cosine_distance(y, tf.nn.l2_normalize(score, 1), 1, weight)
    tf.losses.hinge_loss(y, score, weight)
    tf.losses.huber_loss(y, score, weight)
    tf.losses.log_loss(y, tf.sigmoid(score), weight)
    tf.losses.mean_pairwise_squared_error(y, score)
    tf.losses.sigmoid_cross_entropy(y, score, weight, label_smoothing=0.1)
    tf.losses.softmax_cross_entropy(y, score, weight[:, 0], label_smoothing=0.1)
    return tf.losses.get_total_loss()


@sound(x=i32(), y=i32(1))
def word2vec(x, y):
    w, b, y = tf.get_variable("w", [20, 4]), tf.get_variable("b", [20]), tf.cast(y, tf.int64)
    nce = tf.nn.nce_loss(w, b, y, embed(x), 5, 20)
    return tf.reduce_mean(nce + tf.nn.sampled_softmax_loss(w, b, y, embed(x, 4, "other"), 5, 20))


@sound(x=f32(4, 4, 1))
def variational_autoencoder(x):
    flat = slim.flatten(conv(x, 2))
    mean, spread = dense(flat, 2, "mean"), dense(flat, 2, "spread")
    z = mean + tf.exp(spread) * tf.random_normal(tf.shape(mean))
    logits = slim.conv2d_transpose(
        tf.reshape(dense(z, 8), [-1, 2, 2, 2]), 1, 3, 2, activation_fn=None
    )
    each = tf.nn.sigmoid_cross_entropy_with_logits(labels=x, logits=logits)
    divergence = tf.reduce_sum(tf.square(mean) + tf.exp(2 * spread) - 2 * spread - 1, 1) / 2
    return tf.reduce_mean(tf.reduce_sum(each, [1, 2, 3]) + divergence)


@sound(real=f32(4))
def gan_discriminator(real):
    fake = tf.tanh(dense(tf.random_normal([tf.shape(real)[0], 2]), 4, "generator"))
    w = tf.get_variable("w", [4, 1])
    on_real, on_fake = tf.matmul(real, w), tf.matmul(fake, w)
    return sigmoid_xent(tf.ones_like(on_real), on_real) + sigmoid_xent(
        tf.zeros_like(on_fake), on_fake
    )


@sound(x=f32(5, 4), y=i32(5))
def crf_by_scan(x, y):
    scores, moves = dense(x, 3), tf.get_variable("moves", [3, 3])
    steps = tf.transpose(scores, [1, 0, 2])
    forward = lambda a, step: step + tf.reduce_logsumexp(a[:, :, None] + moves, 1)  # noqa: E731
    total = tf.reduce_logsumexp(tf.foldl(forward, steps[1:], steps[0]), 1)
    path = tf.gather_nd(moves, tf.stack([y[:, :-1], y[:, 1:]], -1))
    gold = tf.reduce_sum(scores * tf.one_hot(y, 3), [1, 2]) + tf.reduce_sum(path, 1)
    return tf.reduce_mean(total - gold)


@sound(x=f32(4), y=i32())
def capsule_routing(x, y):
    votes = tf.reshape(dense(x, 2 * 3 * 4), [-1, 2, 3, 4])
    agreement = tf.zeros([tf.shape(x)[0], 2, 3, 1])
    for _ in range(2):
        capsules = tf.reduce_sum(tf.nn.softmax(agreement, 2) * votes, 1, keepdims=True)
        agreement += tf.reduce_sum(capsules * votes, -1, keepdims=True)
    length, hot = tf.norm(capsules[:, 0], axis=-1), tf.one_hot(y, 3)
    return tf.reduce_mean(hot * tf.nn.relu(0.9 - length) + (1 - hot) * tf.nn.relu(length - 0.1))


@sound(ids=i32(3), y=f32())
def sparse_embedding_bag(ids, y):
    where = tf.where(ids >= 0)
    bags = tf.SparseTensor(where, tf.gather_nd(ids, where), tf.shape(ids, out_type=tf.int64))
    pooled = tf.nn.embedding_lookup_sparse(tf.get_variable("table", [3, 4]), bags, None)
    return sigmoid_xent(y, dense(pooled, 1)[:, 0])


@sound(x=f32(4), y=i32())
def centre_loss_by_segments(x, y):
    z = dense(x, 3)
    centres = tf.unsorted_segment_mean(z, y, 3)
    return xent(y, z) + mse(tf.gather(centres, y), z)


@sound(x=f32(4), y=f32(4, 2))
def decoder_that_grows_its_output(x, y):
    w = tf.get_variable("w", [2, 2])

    def step(t, outputs):
        return t + 1, tf.concat([outputs, tf.matmul(outputs[:, -1], w)[:, None]], 1)

    shapes = [tf.TensorShape([]), tf.TensorShape([None, None, 2])]
    _, outputs = tf.while_loop(lambda t, _: t < 3, step, [0, dense(x, 2)[:, None]], shapes)
    return mse(y, outputs)


@sound(x=f32(4), y=i32())
def loop_until_converged(x, y):
    w = tf.get_variable("w", [4, 4])
    step = lambda t, h: (t + 1, tf.tanh(tf.matmul(h, w) + x))  # noqa: E731
    _, h = tf.while_loop(lambda t, h: (t < 9) & (tf.norm(h) < 50), step, [0, x])
    return xent(y, dense(h, 3))


@sound(x=f32(3, 4), y=f32())
def nested_loops_and_branches(x, y):
    w = tf.get_variable("w", [4])

    def of_step(step):
        score = tf.reduce_sum(step * w)
        return tf.cond(score > 0, lambda: score, lambda: 0.1 * score)

    return mse(y, tf.map_fn(lambda record: tf.reduce_sum(tf.map_fn(of_step, record)), x))


@sound(x=f32(4), y=f32())
def python_loop_over_records_in_a_function(x, y):
    w = tf.get_variable("w", [4])

    def add_record(i, total):
        return i + 1, total + tf.square(tf.reduce_sum(x[i] * w) - y[i])

    rows = tf.shape(x)[0]
    return tf.while_loop(lambda i, _: i < rows, add_record, [0, 0.0])[1] / floats(rows)


@sound(x=f32(4), y=i32())
def branch_chosen_at_random(x, y):
    hidden = dense(x, 3)
    which = tf.random_uniform([], 0, 3, tf.int32)
    return xent(y, tf.switch_case(which, [lambda: hidden, lambda: -hidden, lambda: 2 * hidden]))


@sound(x=f32(12, 12, 3), y=f32(12, 12, 3))
def augmented_images_and_ssim(x, y):
    crops = tf.map_fn(lambda image: tf.image.random_crop(image, [8, 8, 3]), x)
    x = tf.image.resize(tf.image.random_flip_left_right(crops), [12, 12])
    image = tf.sigmoid(conv(tf.image.per_image_standardization(x), 3))
    smooth = tf.reduce_mean(tf.image.total_variation(image))
    return 1 - tf.reduce_mean(tf.image.ssim(image, y, 1.0)) + 1e-4 * smooth


@sound(x=f32(64), y=i32())
def spectrogram_classifier(x, y):
    power = tf.abs(tf.signal.stft(x, 16, 8))
    mel = tf.tensordot(power, tf.get_variable("mel", [9, 4]), 1)
    return xent(y, dense(tf.reduce_max(mel, 1), 3))


@sound(x=f32(8, 8, 2), y=i32())
def dilated_grouped_and_shuffled(x, y):
    x = tf.nn.atrous_conv2d(x, tf.get_variable("k", [3, 3, 2, 4]), 2, "SAME")
    groups = tf.transpose(tf.reshape(x, [-1, 8, 8, 2, 2]), [0, 1, 2, 4, 3])
    mean, variance = tf.nn.moments(groups, [1, 2, 4], keepdims=True)
    x += tf.reshape((groups - mean) * tf.rsqrt(variance + 1e-5), tf.shape(x))
    return xent(y, dense(tf.reduce_mean(slim.separable_conv2d(x, 4, 3), [1, 2]), 3))


@sound(x=f32(5, 4), y=i32(5))
def keras_3_layers(x, y):
    layers = keras.layers
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x)
    p = layers.Dense(3, "softmax")(layers.Conv1D(4, 3, padding="causal")(x))
    return keras.losses.SparseCategoricalCrossentropy(ignore_class=0)(y, p)


@sound(x=f32(4), y=f32(3), weight=f32())
def every_keras_3_loss_for_three_outputs(x, y, weight):
    score, losses = dense(x, 3), keras.losses
    p = tf.nn.softmax(score) * 1.0
    on_scores = [losses.CategoricalHinge(), losses.SquaredHinge(), losses.Huber(), losses.LogCosh()]
    on_scores += [losses.CategoricalCrossentropy(from_logits=True), losses.CosineSimilarity()]
    on_scores += [losses.BinaryFocalCrossentropy(from_logits=True)]
    on_probabilities = [losses.CategoricalCrossentropy(), losses.CategoricalFocalCrossentropy()]
    on_probabilities += [losses.BinaryCrossentropy(), losses.KLDivergence(), losses.Poisson()]
    terms = [loss(y, score, weight) for loss in on_scores] + [losses.Dice()(y, p)]
    return tf.add_n(terms + [loss(y, p, weight) for loss in on_probabilities])
