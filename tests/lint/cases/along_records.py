"""Graphs that work along the wrong axis, each with its mended twin, then correct look-alikes."""

import numpy as np
import tensorflow.compat.v1 as tf

from .blocks import also_fed, conv, dense, each_xent, floats, mse, steps, table, xent
from .registry import crashes, f32, i32, silent, sound


def twins(faulty, code, **inputs):
    """Registers ``build(wrong, *inputs)`` as a faulty case and as a sound one."""

    def register(build):
        for wrong, case in ((True, faulty(code, **inputs)), (False, sound(**inputs))):

            def graph(*fed, wrong=wrong):
                return build(wrong, *fed)

            graph.__name__ = build.__name__ + ("" if wrong else "_fixed")
            case(graph)

    return register


def classified(y, sequence):
    return xent(y, dense(tf.reduce_max(steps(sequence, 4, "last"), 1), 3))


def self_attention_scores(x):
    return tf.matmul(steps(x, 4, "q"), steps(x, 4, "k"), transpose_b=True)


@twins(silent, "cross-record-broadcast", y=f32())
def shapeless_ids_give_a_column(wrong, y):
    ids = also_fed(None, lambda n: np.ones((n, 5)), tf.int32)
    out = dense(tf.reshape(table(ids, 4, "words"), [-1, 20]), 1)
    return mse(y, out if wrong else out[:, 0])


@twins(silent, "over-batch-axis", a=f32(4), b=f32(4), y=f32())
def cosine_by_the_norm_of_the_batch(wrong, a, b, y):
    u, v, axis = dense(a, 5, "a"), dense(b, 5, "b"), None if wrong else 1
    return mse(y, tf.reduce_sum(u * v, 1) / (tf.norm(u, axis=axis) * tf.norm(v, axis=axis)))


@twins(silent, "over-batch-axis", a=f32(4), b=f32(5), y=f32())
def columns_given_length_one(wrong, a, b, y):
    return mse(y, tf.reduce_sum(tf.nn.l2_normalize(dense(a, 5), 0 if wrong else 1) * b, 1))


@twins(silent, "batch-reduced-early", x=f32(5, 4), y=i32())
def einsum_pools_keys_over_the_batch(wrong, x, y):
    equation = "nqd,mkd->nqk" if wrong else "nqd,nkd->nqk"
    scores = tf.einsum(equation, steps(x, 4, "q"), steps(x, 4, "k"))
    return classified(y, tf.matmul(tf.nn.softmax(scores), x))


@twins(silent, "batch-as-sequence", x=f32(5, 4), y=i32())
def backward_direction_reverses_records(wrong, x, y):
    return classified(y, tf.concat([x, tf.reverse(x, [0 if wrong else 1])], 2))


@twins(silent, "batch-as-sequence", x=f32(5, 4), y=i32())
def previous_step_by_rolling_records(wrong, x, y):
    return classified(y, x - tf.roll(x, 1, 0 if wrong else 1))


@twins(silent, "batch-as-sequence", x=f32(5, 4), y=i32())
def previous_step_by_padding_records(wrong, x, y):
    if wrong:
        return classified(y, x + tf.pad(x, [[1, 0], [0, 0], [0, 0]])[:-1])
    return classified(y, x + tf.pad(x, [[0, 0], [1, 0], [0, 0]])[:, :-1])


@twins(silent, "batch-as-sequence", x=f32(6, 6, 1))
def total_variation_between_records(wrong, x):
    out = conv(x, 1)
    return mse(x, out) + tf.nn.l2_loss(out[1:] - out[:-1] if wrong else out[:, 1:] - out[:, :-1])


@twins(silent, "softmax-axis", x=f32(5, 4), keep=f32(5), y=i32())
def padding_mask_on_the_queries(wrong, x, keep, y):
    mask = keep[:, :, None] if wrong else keep[:, None, :]
    return classified(y, tf.matmul(tf.nn.softmax(self_attention_scores(x) - 1e9 * (1 - mask)), x))


@twins(silent, "reshape-as-transpose", x=f32(5, 5, 2), y=i32(5, 5))
def channels_first_logits_flattened(wrong, x, y):
    logits = tf.transpose(conv(x, 3), [0, 3, 1, 2]) if wrong else conv(x, 3)
    return xent(tf.reshape(y, [-1]), tf.reshape(logits, [-1, 3]))


@twins(silent, "target-broadcast", x=f32(4), y=f32(1))
def two_sigmoids_for_one_flag(wrong, x, y):
    p = tf.sigmoid(dense(x, 2 if wrong else 1))
    return -tf.reduce_mean(y * tf.log(p) + (1 - y) * tf.log(1 - p))


@twins(crashes, "flat-index", x=f32(4), action=i32(), target=f32())
def index_pairs_stacked_in_the_wrong_order(wrong, x, action, target):
    columns = [tf.range(tf.shape(x)[0]), action]
    return mse(target, tf.gather_nd(dense(x, 3), tf.stack(columns[:: -1 if wrong else 1], 1)))


@twins(silent, "batch-scrambled", x=f32(4), size=f32(), y=i32())
def records_sorted_without_their_labels(wrong, x, size, y):
    order = tf.argsort(size)
    return xent(y if wrong else tf.gather(y, order), dense(tf.gather(x, order), 3))


@sound(x=f32(2, 2, 3), boxes=f32(8, 4))
def as_many_boxes_as_channels(x, boxes):
    return mse(boxes, tf.reshape(conv(x, 8), [-1, 8, 4]))


@sound(x=f32(5, 6, 1), y=i32())
def mean_image_fed_with_open_height(x, y):
    mean = also_fed([None, 6, 1], lambda n: np.ones((5, 6, 1)))
    return xent(y, dense(tf.reshape(x - mean, [-1, 30]), 3))


@sound(a=f32(4), b=f32(4))
def cross_correlation_of_unit_columns(a, b):
    u, v = (tf.nn.l2_normalize(dense(x, 5, name), 0) for x, name in ((a, "a"), (b, "b")))
    return tf.nn.l2_loss(tf.matmul(u, v, transpose_a=True) - tf.eye(5))


@sound(x=f32(4), y=f32(5))
def error_relative_to_the_norm_of_the_batch(x, y):
    return tf.norm(dense(x, 5) - y) / tf.norm(y)


@sound(x=f32(5, 4), keep=f32(5), y=i32())
def padding_mask_on_queries_and_keys(x, keep, y):
    scores = self_attention_scores(x) - 9 * (1 - keep[:, :, None]) - 9 * (1 - keep[:, None, :])
    return classified(y, tf.matmul(tf.nn.softmax(scores), x))


@sound(x=f32(4), relevance=f32())
def list_likelihood_of_sorted_scores(x, relevance):
    scores = tf.gather(dense(x, 1)[:, 0], tf.argsort(-relevance))
    return tf.reduce_sum(tf.log(tf.cumsum(tf.exp(scores), reverse=True)) - scores)


@twins(silent, "batch-reduced-early", words=i32(5), tags=i32(5))
def mask_applied_after_the_mean(wrong, words, tags):
    losses, real = each_xent(tags, steps(table(words, 4, "t"), 3)), floats(tags > 0)
    return tf.reduce_sum((tf.reduce_mean(losses) if wrong else losses) * real) / tf.reduce_sum(real)


@twins(silent, "norm-axis", images=f32(6, 8, 2))
def gradient_penalty_over_the_height(wrong, images):
    (slopes,) = tf.gradients(tf.tanh(conv(images, 1)), images)
    return mse(
        1.0, tf.norm(slopes, axis=1) if wrong else tf.norm(tf.reshape(slopes, [-1, 96]), axis=1)
    )


@sound(images=f32(6, 8, 2))
def unit_vector_at_each_pixel(images):
    field = conv(images, 3)
    channels_first = tf.transpose(field, [0, 3, 1, 2])
    return mse(1.0, tf.norm(field, axis=3)) + mse(1.0, tf.norm(channels_first, axis=1))


def flat_ids():
    return also_fed([None], lambda rows: np.ones(5 * rows), tf.int32)


@sound(x=f32(4))
def flat_targets_for_reshaped_logits(x):
    return xent(flat_ids(), tf.reshape(dense(x, 5 * 3), [-1, 3]))


@sound(x=f32(5, 4))
def flat_targets_for_joined_steps(x):
    states = tf.concat(tf.unstack(tf.tanh(steps(x, 6, "cell")), axis=1), 1)
    return xent(flat_ids(), dense(tf.reshape(states, [-1, 6]), 3))


@sound(words=i32(5))
def flat_targets_and_weights_of_a_tagger(words):
    logits = dense(tf.reshape(table(words, 4, "t"), [-1, 4]), 3)
    return tf.reduce_mean(each_xent(flat_ids(), logits) * floats(flat_ids()))


@sound(x=f32(4), samples=f32(6))
def every_quantile_against_every_sample(x, samples):
    gaps = samples[:, None, :] - tf.expand_dims(dense(x, 5), 2)
    levels = tf.reshape(tf.linspace(0.1, 0.9, 5), [5, 1])
    return tf.reduce_mean(tf.abs(levels - floats(gaps < 0)) * tf.abs(gaps))


@sound(x=f32(4), samples=f32(6))
def energy_score_of_an_ensemble(x, samples):
    return tf.reduce_mean(tf.abs(samples[:, None, :] - dense(x, 5)[:, :, None]))
