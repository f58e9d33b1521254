"""Graphs that build, and fail when run at some batch size."""

import tensorflow.compat.v1 as tf
from tf_keras.src.layers.rnn import legacy_cells as cells

from .blocks import (
    conv,
    dense,
    dense_xent,
    each_xent,
    embed,
    floats,
    mse,
    pool,
    sigmoid_xent,
    to_sparse,
    xent,
)
from .registry import crashes, f32, i32


@crashes("logits-labels-rank", x=f32(6, 6, 1), y=i32(1))
def pooled_map_as_logits(x, y):
    return xent(tf.squeeze(y), tf.reduce_mean(conv(x, 3), [1, 2], keepdims=True))


@crashes("logits-labels-rank", x=f32(5, 4), y=i32(1))
def every_step_for_one_label(x, y):
    return tf.losses.sparse_softmax_cross_entropy(tf.squeeze(y), dense(x, 3))


@crashes("logits-labels-rank", x=f32(4), y=i32(1))
def column_labels_for_squeezed_logits(x, y):
    return xent(y, tf.squeeze(dense(x, 3)[:, None]))


@crashes("label-encoding", x=f32(4), y=i32())
def id_vector_for_dense_xent(x, y):
    return dense_xent(floats(y), dense(x, 3))


@crashes("label-encoding", x=f32(4), y=i32())
def id_vector_in_handwritten_xent(x, y):
    return -tf.reduce_mean(floats(y) * tf.nn.log_softmax(dense(x, 3)))


@crashes("logits-labels-classes", x=f32(4), y=i32(1))
def one_hot_of_other_depth(x, y):
    return dense_xent(tf.one_hot(tf.squeeze(y), 4), dense(x, 3))


@crashes("logits-labels-classes", x=f32(4), y=f32(5))
def fewer_logits_than_one_hot_columns(x, y):
    return xent(tf.argmax(y, 1), dense(x, 2))


@crashes("logits-labels-rows", x=f32(5, 4), y=i32())
def steps_folded_for_one_label(x, y):
    return xent(y, dense(tf.reshape(x, [-1, 4]), 3))


@crashes("logits-labels-rows", x=f32(4), y=i32())
def first_record_dropped_from_logits(x, y):
    return xent(y, dense(x, 3)[1:])


@crashes("logits-labels-rows", x=f32(4), y=i32(5))
def one_prediction_for_every_step(x, y):
    return xent(tf.reshape(y, [-1]), dense(x, 3))


@crashes("over-batch-axis", x=f32(4), y=f32(3))
def argmax_of_labels_without_axis(x, y):
    return xent(tf.argmax(y), dense(x, 3))


@crashes("bare-squeeze", x=f32(4), y=i32(1))
def bare_squeeze_in_tf_losses(x, y):
    return tf.losses.sparse_softmax_cross_entropy(tf.squeeze(y), dense(x, 3))


@crashes("bare-squeeze", x=f32(1, 4), z=f32(2), y=i32())
def bare_squeeze_before_concat(x, z, y):
    joined = tf.concat([tf.squeeze(x), z], 1)
    return xent(y, tf.matmul(joined, tf.get_variable("w", [6, 3])))


@crashes("bare-squeeze", x=f32(4), y=f32())
def bare_squeeze_before_indexing(x, y):
    return mse(y, tf.squeeze(dense(x, 2)[:, None])[:, 0])


@crashes("bare-squeeze", x=i32(1), y=f32())
def bare_squeeze_before_sum_over_features(x, y):
    return mse(y, tf.reduce_sum(tf.squeeze(embed(x)), 1))


@crashes("flatten-size", x=f32(4, 4, 1), y=i32())
def flatten_too_large(x, y):
    return xent(y, dense(tf.reshape(pool(conv(x, 2)), [-1, 32]), 3))


@crashes("flatten-size", x=f32(7, 7, 1), y=i32())
def flatten_forgets_valid_padding(x, y):
    return xent(y, dense(tf.reshape(conv(x, 2, padding="VALID"), [-1, 7 * 7 * 2]), 3))


@crashes("flatten-size", x=f32(48), y=i32())
def colour_image_read_as_grey(x, y):
    maps = conv(tf.reshape(x, [-1, 4, 4, 1]), 2)
    return xent(y, dense(tf.reduce_mean(maps, [1, 2]), 3))


@crashes("flatten-size", x=f32(4, 4, 2), y=i32())
def flatten_with_true_batch_and_wrong_width(x, y):
    return xent(y, dense(tf.reshape(x, [tf.shape(x)[0], 16]), 3))


@crashes("fixed-batch-size", x=f32(2, 7), y=i32())
def reshape_with_fixed_batch_and_free_width(x, y):
    return xent(y, tf.matmul(tf.reshape(x, [7, -1]), tf.get_variable("w", [14, 3])))


@crashes("fixed-batch-size", x=f32(4))
def noise_with_fixed_batch(x):
    code = dense(x, 2, "mean") + tf.random_normal([7, 2]) * tf.exp(dense(x, 2, "spread"))
    return mse(x, dense(code, 4))


@crashes("fixed-batch-size", x=f32(4))
def discriminator_labels_with_fixed_batch(x):
    return sigmoid_xent(tf.ones([7, 1]), dense(x, 1))


@crashes("fixed-batch-size", x=f32(4), y=i32())
def row_numbers_with_fixed_batch(x, y):
    log_p = tf.nn.log_softmax(dense(x, 3))
    return -tf.reduce_mean(tf.gather_nd(log_p, tf.stack([tf.range(7), y], 1)))


@crashes("fixed-batch-size", x=f32(5, 4), y=i32())
def class_token_tiled_for_fixed_batch(x, y):
    token = tf.tile(tf.get_variable("token", [1, 1, 4]), [7, 1, 1])
    return xent(y, dense(tf.reduce_mean(tf.concat([token, x], 1), 1), 3))


@crashes("fixed-batch-size", x=f32(4), y=f32(2))
def bias_with_a_row_for_each_record(x, y):
    return mse(y, tf.matmul(x, tf.get_variable("w", [4, 2])) + tf.get_variable("b", [7, 2]))


@crashes("fixed-batch-size", x=f32(4), y=i32())
def batch_of_one_written_in(x, y):
    return xent(y, dense(tf.reshape(x, [1, 4]), 3))


@crashes("fixed-batch-size", x=f32(4), z=f32(4))
def eye_with_fixed_batch(x, z):
    return dense_xent(tf.eye(7), tf.matmul(dense(x, 3), z[:, :3], transpose_b=True))


@crashes("fixed-batch-size", x=f32(2, 2), y=i32())
def fixed_batch_in_a_function(x, y):
    return xent(y, dense(tf.function(lambda x: tf.reshape(x, [7, 4]))(x), 3))


@crashes("fixed-batch-size", x=f32(5, 4), y=f32(2))
def scan_from_fixed_state(x, y):
    w = tf.get_variable("w", [4, 2])
    steps = tf.transpose(x, [1, 0, 2])
    states = tf.scan(lambda h, step: tf.tanh(h + tf.matmul(step, w)), steps, tf.zeros([7, 2]))
    return mse(y, states[-1])


@crashes("shape-mismatch", x=f32(4))
def batch_split_in_halves(x):
    first, second = tf.split(dense(x, 3), 2)
    return mse(first, second)


@crashes("fixed-batch-size", x=f32(4), y=i32())
def top_k_of_a_small_batch(x, y):
    return tf.reduce_mean(tf.nn.top_k(each_xent(y, dense(x, 3)), 3).values)


@crashes("shape-mismatch", x=f32(5, 4), y=f32(4))
def loop_runs_one_step_too_far(x, y):
    w = tf.get_variable("w", [4])
    start = [0, tf.zeros_like(y)]
    _, total = tf.while_loop(lambda t, _: t <= 5, lambda t, h: (t + 1, h + x[:, t] * w), start)
    return mse(y, total)


@crashes("shape-mismatch", x=f32(4), y=i32())
def shape_assertion_that_is_false(x, y):
    with tf.control_dependencies([tf.assert_equal(tf.shape(x)[0], 2 * tf.shape(y)[0])]):
        return xent(y, dense(x, 3))


@crashes("shape-mismatch", x=f32(4), y=i32())
def mismatch_in_a_branch_that_data_chooses(x, y):
    hidden = dense(x, 3)
    doubled = lambda: tf.concat([hidden, hidden], 0)[: tf.shape(x)[0] + 2] + tf.tile(hidden, [5, 1])  # noqa: E731
    return xent(y, tf.cond(tf.reduce_max(x) > 0, doubled, lambda: hidden))


@crashes("batch-axis-misaligned", x=f32(5, 4), length=f32(), y=i32())
def sum_divided_by_flat_lengths(x, length, y):
    return xent(y, dense(tf.reduce_sum(x, 1) / length, 3))


@crashes("batch-axis-misaligned", x=f32(4), y=f32(3))
def softmax_by_hand_without_keepdims(x, y):
    e = tf.exp(dense(x, 3))
    return -tf.reduce_mean(y * tf.log(e / tf.reduce_sum(e, 1)))


@crashes("batch-axis-misaligned", x=f32(5, 4), y=i32(5))
def time_major_logits_for_batch_major_labels(x, y):
    return xent(y, dense(tf.transpose(x, [1, 0, 2]), 3))


@crashes("batch-axis-misaligned", x=f32(4), y=f32(4))
def weights_on_the_wrong_side(x, y):
    return tf.reduce_mean(tf.square(tf.matmul(tf.get_variable("w", [1, 4]), x - y)))


@crashes("batch-axis-misaligned", x=f32(5, 4), context=f32(4), y=f32(5))
def context_without_time_axis(x, context, y):
    return mse(y, dense(x + context, 1)[..., 0])


@crashes("batch-axis-misaligned", x=f32(4, 4, 2), y=f32(4, 4, 2))
def channel_gate_without_spatial_axes(x, y):
    gate = tf.sigmoid(dense(tf.reduce_mean(x, [1, 2]), 2))
    return mse(y, x * gate)


@crashes("batch-reduced-early", x=f32(5, 4), y=i32())
def pooled_over_records_not_steps(x, y):
    return xent(y, dense(tf.reduce_mean(tf.tanh(dense(x, 6, "hidden")), 0), 3))


@crashes("length-mismatch", tokens=i32(None))
def labels_shifted_but_not_inputs(tokens):
    return xent(tokens[:, 1:], dense(embed(tokens), 3))


@crashes("length-mismatch", tokens=i32(6))
def flattened_sequence_off_by_one(tokens):
    logits = tf.reshape(dense(embed(tokens[:, :-1]), 3), [-1, 3])
    return xent(tf.reshape(tokens, [-1]), logits)


@crashes("length-mismatch", tokens=i32(None), length=i32())
def mask_one_step_too_long(tokens, length):
    each = each_xent(tokens[:, 1:], dense(embed(tokens[:, :-1]), 3))
    return tf.reduce_mean(each * tf.sequence_mask(length, tf.shape(tokens)[1], tf.float32))


@crashes("length-mismatch", x=f32(None, 2), y=f32(None, 1))
def differences_against_every_target(x, y):
    return mse(y, dense(x[:, 1:] - x[:, :-1], 1))


@crashes("length-mismatch", x=f32(None, None, 1))
def autoencoder_that_does_not_upsample(x):
    return mse(x, conv(x, 1, stride=2))


@crashes("length-mismatch", x=f32(None, 2))
def valid_convolution_against_its_input(x):
    return mse(x, tf.nn.conv1d(x, tf.get_variable("k", [3, 2, 2]), 1, "VALID"))


@crashes("batch-reduced-early", x=f32(4), y=f32(3))
def logits_averaged_over_records(x, y):
    return dense_xent(y, tf.reduce_mean(dense(x, 3), 0, keepdims=True))


@crashes("fixed-batch-size", x=f32(4), y=i32())
def batch_cut_to_a_size_on_one_side(x, y):
    return xent(y, dense(x[:256], 3))


@crashes("length-mismatch", x=f32(6, 4), y=i32(6), length=i32())
def mask_without_maxlen(x, y, length):
    return tf.reduce_mean(each_xent(y, dense(x, 3)) * tf.sequence_mask(length, dtype=tf.float32))


@crashes("batch-axis-misaligned", x=f32(6, 4), y=i32(2), length=i32())
def batch_major_logits_for_ctc(x, y, length):
    return tf.reduce_mean(tf.nn.ctc_loss(to_sparse(y), dense(x, 4), length))


@crashes("batch-axis-misaligned", x=f32(6, 4), y=i32())
def last_state_of_a_time_major_rnn(x, y):
    _, state = tf.nn.dynamic_rnn(cells.GRUCell(3), x, dtype=tf.float32, time_major=True)
    return xent(y, dense(state, 3))


@crashes("label-encoding", x=f32(4), y=f32(3))
def squeezed_one_hot_for_tf_losses(x, y):
    return tf.losses.sparse_softmax_cross_entropy(tf.cast(tf.squeeze(y), tf.int32), dense(x, 3))


@crashes("shape-mismatch", x=f32(4), y=f32())
def two_outputs_flattened_for_one_target(x, y):
    return mse(y, tf.reshape(dense(x, 2), [-1]))


@crashes("fixed-batch-size", x=f32(4), y=i32())
def slice_with_fixed_batch(x, y):
    return xent(tf.slice(y, [0], [7]), dense(tf.slice(x, [0, 0], [7, 4]), 3))


@crashes("fixed-batch-size", x=f32(4), y=i32())
def weights_with_fixed_batch(x, y):
    return tf.losses.sparse_softmax_cross_entropy(y, dense(x, 3), tf.ones([7]))
