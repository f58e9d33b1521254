"""Graphs that run at every batch size, and train on the wrong loss."""

import keras
import tensorflow.compat.v1 as tf
import tf_keras
import tf_slim as slim
from tf_keras.src.layers.rnn import legacy_cells as cells

from .blocks import (
    conv,
    dense,
    dense_xent,
    each_xent,
    embed,
    floats,
    mse,
    sigmoid_xent,
    weight_decay,
    xent,
)
from .registry import f32, i32, silent, u8


@silent("cross-record-broadcast", x=f32(4), y=f32())
def column_minus_vector(x, y):
    return mse(y, dense(x, 1))


@silent("cross-record-broadcast", x=f32(4), y=f32(1))
def vector_minus_column(x, y):
    return tf.sqrt(tf.reduce_mean(tf.squared_difference(dense(x, 1)[:, 0], y)))


@silent("cross-record-broadcast", x=f32(4), y=f32())
def target_expanded_for_flat_prediction(x, y):
    return tf.reduce_mean(tf.abs(tf.expand_dims(y, 1) - tf.reduce_sum(dense(x, 3), 1)))


@silent("cross-record-broadcast", x=f32(4), y=f32(1))
def prediction_as_a_row(x, y):
    return mse(y, tf.matmul(tf.get_variable("w", [1, 4]), x, transpose_b=True))


@silent("cross-record-broadcast", x=f32(4), y=f32())
def handwritten_logistic_loss_on_column(x, y):
    p = tf.sigmoid(dense(x, 1))
    positive = y * tf.log(p)
    negative = (1 - y) * tf.log(1 - p)
    return -tf.reduce_mean(positive + negative)


@silent("cross-record-broadcast", x=f32(4), y=f32())
def hinge_on_column(x, y):
    return tf.reduce_mean(tf.maximum(0.0, 1 - (2 * y - 1) * dense(x, 1)))


@silent("cross-record-broadcast", user=i32(), item=i32(), y=f32())
def bias_column_added_to_dot_product(user, item, y):
    dot = tf.reduce_sum(embed(user, 4, "users") * embed(item, 4, "items"), 1)
    return mse(y, dot + embed(user, 1, "bias"))


@silent("cross-record-broadcast", state=f32(4), after=f32(4), reward=f32(1))
def td_target_from_reward_column(state, after, reward):
    best = tf.reduce_max(dense(after, 3, "target"), 1)
    return mse(tf.stop_gradient(reward + 0.9 * best), dense(state, 3)[:, 0])


@silent("cross-record-broadcast", x=f32(4), y=i32(), old=f32(1))
def policy_ratio_against_column(x, y, old):
    return -tf.reduce_mean(tf.clip_by_value(tf.exp(-each_xent(y, dense(x, 3)) - old), 0.8, 1.2))


@silent("cross-record-broadcast", left=f32(4), right=f32(4), same=f32(1))
def siamese_distance_against_column(left, right, same):
    distance = tf.norm(dense(left, 3, "left") - dense(right, 3, "right"), axis=1)
    return tf.reduce_mean(same * distance + (1 - same) * tf.nn.relu(1 - distance))


@silent("cross-record-broadcast", x=f32(4), y=f32(1), keep=f32())
def where_with_flat_condition(x, y, keep):
    return tf.reduce_mean(tf.where_v2(keep > 0.5, tf.square(dense(x, 1) - y), 0.0))


@silent("cross-record-broadcast", x=f32(4), y=f32())
def broadcast_inside_a_function(x, y):
    return tf.function(mse)(y, dense(x, 1))


@silent("cross-record-broadcast", x=f32(5, 4), y=f32())
def last_step_kept_as_an_axis(x, y):
    outputs, _ = tf.nn.dynamic_rnn(cells.GRUCell(3), x, dtype=tf.float32)
    return mse(y, dense(outputs[:, -1], 1))


@silent("cross-record-broadcast", x=f32(None, 4), y=f32(2))
def pooling_keeps_its_axis(x, y):
    return mse(y, tf.reduce_mean(dense(x, 2), 1, keepdims=True))


@silent("cross-record-broadcast", x=f32(4), y=f32())
def keras_huber_function_broadcast(x, y):
    return tf.reduce_mean(tf_keras.losses.huber(y, dense(x, 1)))


@silent("cross-record-broadcast", x=f32(4), y=i32(), reward=f32())
def picked_log_probability_column(x, y, reward):
    chosen = tf.gather(tf.nn.log_softmax(dense(x, 3)), y[:, None], batch_dims=1)
    return -tf.reduce_mean(chosen * reward)


@silent("cross-record-broadcast", x=f32(4), y=f32(1))
def bare_squeeze_of_one_side(x, y):
    return mse(y, tf.squeeze(dense(x, 1)))


@silent("cross-record-broadcast", x=f32(4), y=f32(1))
def tf_losses_after_hidden_rank(x, y):
    return tf.losses.mean_squared_error(tf.squeeze(y), dense(x, 1))


@silent("cross-record-broadcast", x=f32(4), y=f32(1))
def sigmoid_xent_after_hidden_rank(x, y):
    return sigmoid_xent(tf.squeeze(y), dense(x, 1))


@silent("batch-scrambled", x=f32(5, 4), y=i32(5))
def time_major_rows_for_batch_major_labels(x, y):
    rows = tf.concat(tf.unstack(x, axis=1), 0)
    return xent(tf.reshape(y, [-1]), dense(rows, 3))


@silent("batch-scrambled", x=f32(5, 4), y=i32())
def split_into_steps_without_transpose(x, y):
    steps = tf.split(tf.reshape(x, [-1, 4]), 5)
    return xent(y, dense(tf.add_n(steps), 3))


@silent("batch-scrambled", x=f32(5, 4), y=i32())
def time_major_rnn_fed_by_reshape(x, y):
    steps = tf.reshape(x, [5, -1, 4])
    outputs, _ = tf.nn.dynamic_rnn(cells.GRUCell(3), steps, dtype=tf.float32, time_major=True)
    return xent(y, dense(outputs[-1], 3))


@silent("batch-scrambled", x=f32(5, 4), y=f32(5, 2))
def stacked_steps_reshaped_to_batch_major(x, y):
    steps = tf.stack([step[:, :2] for step in tf.unstack(dense(x, 3), axis=1)])
    return mse(y, tf.reshape(steps, [-1, 5, 2]))


@silent("batch-scrambled", x=f32(4), z=f32(4), y=i32())
def labels_repeated_where_views_are_tiled(x, z, y):
    return xent(tf.repeat(y, 2), dense(tf.concat([x, z], 0), 3))


@silent("batch-scrambled", x=f32(4), y=f32(2))
def columns_by_reshape(x, y):
    return mse(tf.transpose(y), tf.matmul(tf.get_variable("w", [2, 4]), tf.reshape(x, [4, -1])))


@silent("batch-scrambled", x=f32(None, 4), y=i32(None))
def open_length_reshaped_to_time_major(x, y):
    rows, steps = tf.shape(x)[0], tf.shape(x)[1]
    return xent(tf.transpose(y), tf.reshape(dense(x, 3), [steps, rows, 3]))


@silent("batch-reduced-early", user=i32(), item=i32(), y=f32())
def dot_product_without_axis(user, item, y):
    return mse(y, tf.reduce_sum(embed(user, 4, "users") * embed(item, 4, "items")))


@silent("batch-reduced-early", x=f32(4), y=f32(1))
def mean_before_square(x, y):
    return tf.square(tf.reduce_mean(dense(x, 1) - y))


@silent("batch-reduced-early", x=f32(4), y=f32())
def first_record_for_first_column(x, y):
    return mse(y, dense(x, 1)[0])


@silent("batch-reduced-early", x=f32(4), y=i32(), weight=f32())
def weights_after_the_mean(x, y, weight):
    return tf.reduce_mean(xent(y, dense(x, 3)) * weight)


@silent("batch-reduced-early", x=f32(4), y=f32(3))
def likelihood_summed_before_log(x, y):
    return -tf.log(tf.reduce_sum(y * tf.nn.softmax(dense(x, 3))))


@silent("batch-reduced-early", anchor=f32(4), near=f32(4), far=f32(4))
def triplet_distances_without_axis(anchor, near, far):
    w = tf.get_variable("w", [4, 3])
    a, p, n = (tf.matmul(x, w) for x in (anchor, near, far))
    gap = tf.reduce_sum(tf.square(a - p)) - tf.reduce_sum(tf.square(a - n))
    return tf.reduce_mean(tf.maximum(gap + 0.2, 0.0))


@silent("batch-reduced-early", x=f32(4, 4, 1), y=f32(2))
def global_pooling_over_the_wrong_axes(x, y):
    return mse(y, tf.reduce_mean(conv(x, 2), [0, 1, 2]))


@silent("squashed-logits", x=f32(4), y=i32())
def default_relu_of_slim(x, y):
    return tf.losses.sparse_softmax_cross_entropy(y, slim.fully_connected(x, 3))


@silent("squashed-logits", x=f32(4), y=f32(3))
def tanh_as_logits(x, y):
    return tf.losses.softmax_cross_entropy(y, tf.tanh(dense(x, 3)))


@silent("squashed-logits", x=f32(4), y=i32())
def dropout_after_softmax(x, y):
    return xent(y, tf.nn.dropout(tf.nn.softmax(dense(x, 3)), rate=0.2))


@silent("squashed-logits", x=f32(4), y=i32())
def averaged_ensemble_as_logits(x, y):
    return xent(y, (tf.nn.softmax(dense(x, 3, "a")) + tf.nn.softmax(dense(x, 3, "b"))) / 2)


@silent("squashed-logits", x=f32(4), y=f32(3))
def log_softmax_of_softmax(x, y):
    return -tf.reduce_mean(y * tf.nn.log_softmax(tf.nn.softmax(dense(x, 3))))


@silent("squashed-logits", x=f32(4), y=f32(3))
def handwritten_softmax_as_logits(x, y):
    e = tf.exp(dense(x, 3))
    return dense_xent(y, e / tf.reduce_sum(e, 1, keepdims=True))


@silent("squashed-logits", x=f32(4), y=f32(1))
def sigmoid_for_weighted_xent(x, y):
    p = tf.sigmoid(dense(x, 1))
    return tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(y, p, 2.0))


@silent("squashed-logits", x=f32(5, 4), y=i32(5))
def softmax_of_each_step_reshaped(x, y):
    return xent(tf.reshape(y, [-1]), tf.reshape(tf.nn.softmax(dense(x, 3)), [-1, 3]))


@silent("squashed-logits", x=f32(4), y=f32(1))
def sigmoid_through_split(x, y):
    packed = tf.concat([tf.sigmoid(dense(x, 1)), dense(x, 2, "box")], -1)
    score, box = tf.split(packed, [1, 2], -1)
    return tf.losses.sigmoid_cross_entropy(y, score) + tf.reduce_mean(tf.square(box))


@silent("squashed-logits", x=f32(4), y=f32(1))
def keras_told_that_probabilities_are_logits(x, y):
    p = tf.reshape(tf.sigmoid(dense(x, 1)), [-1, 1])
    return tf_keras.losses.BinaryCrossentropy(from_logits=True)(y, p)


@silent("squashed-logits", x=f32(4), y=i32())
def sigmoid_before_softmax_xent(x, y):
    return xent(y, tf.sigmoid(dense(x, 3)))


@silent("logits-as-probabilities", x=f32(4), y=f32(1))
def log_loss_on_scores(x, y):
    return tf.losses.log_loss(y, dense(x, 1))


@silent("logits-as-probabilities", x=f32(4), y=f32(3))
def keras_categorical_on_scores(x, y):
    return tf_keras.losses.CategoricalCrossentropy()(y, dense(x, 3))


@silent("logits-as-probabilities", x=f32(4), y=f32(1))
def keras_binary_on_scores(x, y):
    return tf_keras.losses.BinaryCrossentropy()(y, slim.fully_connected(x, 1, None))


@silent("logits-as-probabilities", x=f32(4), y=f32(3))
def softmax_forgotten_before_log(x, y):
    return -tf.reduce_mean(tf.reduce_sum(y * tf.log(dense(x, 3) + 1e-8), 1))


@silent("logits-as-probabilities", x=f32(4), y=f32(1))
def tanh_for_keras_binary(x, y):
    return tf_keras.losses.BinaryCrossentropy()(y, tf.tanh(dense(x, 1)))


@silent("logits-as-probabilities", x=f32(4), y=f32(3))
def keras_kl_divergence_on_scores(x, y):
    return tf_keras.losses.KLDivergence()(y, dense(x, 3))


@silent("swapped-arguments", x=f32(4), y=f32(1))
def sigmoid_xent_swapped(x, y):
    return tf.losses.sigmoid_cross_entropy(dense(x, 1), y)


@silent("swapped-arguments", x=f32(4), y=i32())
def tf_losses_swapped(x, y):
    return tf.losses.softmax_cross_entropy(dense(x, 3), tf.one_hot(y, 3)) + weight_decay()


@silent("swapped-arguments", x=f32(4), y=f32(3))
def keras_categorical_swapped(x, y):
    return tf_keras.losses.CategoricalCrossentropy()(tf.nn.softmax(dense(x, 3)), y)


@silent("swapped-arguments", x=f32(4), y=f32(1))
def log_loss_swapped(x, y):
    return tf.losses.log_loss(tf.sigmoid(dense(x, 1)), y)


@silent("label-encoding", x=f32(4), y=f32(1))
def ids_against_probabilities(x, y):
    return mse(y, tf.nn.softmax(dense(x, 3)))


@silent("label-encoding", x=f32(5, 4), y=i32(5, 1))
def id_columns_of_a_sequence(x, y):
    return -tf.reduce_mean(floats(y) * tf.nn.log_softmax(dense(x, 3)))


@silent("single-class", x=f32(4), y=i32(1))
def argmax_of_an_id_column(x, y):
    return xent(tf.argmax(y, 1), dense(x, 3))


@silent("single-class", x=f32(4), y=f32(1))
def softmax_in_place_of_sigmoid(x, y):
    return tf.losses.log_loss(y, tf.nn.softmax(dense(x, 1)))


@silent("single-class", x=f32(4, 4, 1), y=f32(4, 4, 1))
def one_channel_segmentation_softmax(x, y):
    return tf.losses.softmax_cross_entropy(y, conv(x, 1))


@silent("single-class", x=f32(5, 4), y=i32())
def attention_by_query_column(x, y):
    query = tf.reduce_mean(dense(x, 4, "query"), 1)[:, :, None]
    return xent(y, dense(tf.reduce_sum(tf.nn.softmax(tf.matmul(x, query)) * x, 1), 3))


@silent("over-batch-axis", x=f32(5, 4), y=i32())
def attention_over_records(x, y):
    attention = tf.nn.softmax(dense(x, 1, "score"), axis=0)
    return xent(y, dense(tf.reduce_sum(attention * x, 1), 3))


@silent("over-batch-axis", x=f32(4), y=f32(3))
def softmax_by_hand_without_axis(x, y):
    e = tf.exp(dense(x, 3))
    return -tf.reduce_mean(y * tf.log(e / tf.reduce_sum(e)))


@silent("over-batch-axis", x=f32(4), y=f32())
def softmax_xent_of_flat_scores(x, y):
    return dense_xent(y, dense(x, 1)[:, 0])


@silent("over-batch-axis", x=f32(4), y=f32(3))
def xent_along_axis_zero(x, y):
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits_v2(y, dense(x, 3), axis=0))


@silent("over-batch-axis", x=f32(4), y=f32())
def flat_softmax_as_binary_probability(x, y):
    return tf.losses.log_loss(y, tf.nn.softmax(dense(x, 1)[:, 0]))


@silent("no-gradient", x=f32(4), y=i32())
def error_rate_as_loss(x, y):
    wrong = tf.not_equal(tf.argmax(dense(x, 3), 1, output_type=tf.int32), y)
    return tf.reduce_mean(floats(wrong))


@silent("no-gradient", x=f32(4), y=f32(1))
def dice_on_thresholded_output(x, y):
    p = floats(tf.sigmoid(dense(x, 1)) > 0.5)
    return 1 - 2 * tf.reduce_sum(p * y) / (tf.reduce_sum(p + y) + 1) + weight_decay()


@silent("no-gradient", x=f32(4), y=f32(1))
def dice_term_cut_beside_cross_entropy(x, y):
    score = dense(x, 1)
    p = tf.round(tf.sigmoid(score))
    return sigmoid_xent(y, score) - tf.reduce_sum(p * y) / (tf.reduce_sum(p + y) + 1)


@silent("no-gradient", x=f32(4), y=i32())
def sign_in_a_hidden_layer(x, y):
    return xent(y, dense(tf.sign(dense(x, 5, "hidden")), 3))


@silent("no-gradient", x=f32(4), y=i32())
def stop_gradient_on_the_logits(x, y):
    return xent(y, tf.stop_gradient(dense(x, 3))) + weight_decay()


@silent("no-gradient", x=f32(4), y=i32(), z=f32(1))
def stop_gradient_on_one_head(x, y, z):
    return xent(y, dense(x, 3)) + mse(z, tf.stop_gradient(dense(x, 1, "value")))


@silent("no-gradient", x=f32(4), y=i32(1))
def prediction_cast_to_integer(x, y):
    return tf.reduce_mean(floats(tf.abs(tf.cast(dense(x, 1), tf.int32) - y))) + weight_decay()


@silent("no-gradient", x=f32(4), y=i32())
def one_hot_of_argmax_as_logits(x, y):
    return xent(y, tf.one_hot(tf.argmax(dense(x, 3), 1), 3)) + weight_decay()


@silent("no-gradient", x=f32(3), y=i32())
def model_left_out_of_the_loss(x, y):
    dense(x, 3)
    return xent(y, x) + weight_decay()


@silent("no-gradient", x=f32(4), y=i32(), z=f32())
def head_cut_before_the_terms_are_averaged(x, y, z):
    count = tf.floor(dense(x, 1, "count"))[:, 0]
    return tf.reduce_mean(each_xent(y, dense(x, 3)) + tf.square(count - z))


@silent("loss-not-scalar", x=f32(4), y=i32())
def loss_for_each_record(x, y):
    return each_xent(y, dense(x, 3)) + weight_decay()


@silent("py-func", x=f32(4), y=i32())
def python_preprocessing(x, y):
    return xent(y, dense(tf.reshape(tf.py_func(abs, [x], tf.float32), [-1, 4]), 3))


@silent("unsigned-wrap", x=u8(4), y=i32())
def centred_before_the_cast(x, y):
    return xent(y, dense(floats(x - 128) / 128, 3))


@silent("unsigned-wrap", before=u8(4), after=u8(4), y=i32())
def difference_of_frames(before, after, y):
    return xent(y, dense(floats(after - before), 3))


@silent("unsigned-wrap", first=u8(4), second=u8(4), y=i32())
def mean_of_two_frames(first, second, y):
    return xent(y, dense(floats(first + second) / 2, 3))


@silent("cross-record-broadcast", x=f32(4), y=i32())
def gather_without_batch_dims(x, y):
    return -tf.reduce_mean(tf.gather(tf.nn.log_softmax(dense(x, 3)), y, axis=1))


@silent("cross-record-broadcast", user=i32(), item=i32(), y=f32())
def matmul_for_a_dot_product(user, item, y):
    return mse(y, tf.matmul(embed(user, 4, "users"), embed(item, 4, "items"), transpose_b=True))


@silent("cross-record-broadcast", x=f32(4), y=f32(3))
def matmul_of_labels_and_log_probabilities(x, y):
    return -tf.reduce_mean(tf.matmul(y, tf.transpose(tf.nn.log_softmax(dense(x, 3)))))


@silent("cross-record-broadcast", x=f32(4), y=i32(1))
def class_weights_looked_up_by_a_column(x, y):
    return tf.reduce_mean(each_xent(y[:, 0], dense(x, 3)) * tf.gather([1.0, 2.0, 5.0], y))


@silent("cross-record-broadcast", x=f32(5, 4), y=f32(2))
def keras_3_mse_of_a_kept_axis(x, y):
    return keras.losses.MeanSquaredError()(y, tf.reduce_max(dense(x, 2), 1, keepdims=True))


@silent("cross-record-broadcast", x=f32(4), y=f32())
def gaussian_likelihood_on_columns(x, y):
    spread = dense(x, 1, "spread")
    return tf.reduce_mean(tf.square(y - dense(x, 1)) * tf.exp(-spread) + spread)


@silent("batch-as-sequence", x=f32(5, 4), y=i32())
def time_major_rnn_on_batch_major_data(x, y):
    outputs, _ = tf.nn.dynamic_rnn(cells.GRUCell(3), x, dtype=tf.float32, time_major=True)
    return xent(y, dense(outputs[:, -1], 3))


@silent("batch-as-sequence", x=f32(4), y=f32(1))
def lstm_over_a_new_first_axis(x, y):
    return mse(y, dense(tf_keras.layers.LSTM(3, return_sequences=True)(x[None])[0], 1))


@silent("batch-as-sequence", x=f32(4), y=i32())
def convolution_over_a_new_first_axis(x, y):
    return xent(y, tf.nn.conv1d(x[None], tf.get_variable("k", [3, 4, 3]), 1, "SAME")[0])


@silent("over-batch-axis", x=f32(4), y=f32(3))
def l2_normalize_without_axis(x, y):
    return 1 - tf.reduce_mean(tf.reduce_sum(tf.nn.l2_normalize(dense(x, 3)) * y, 1))


@silent("squashed-logits", x=f32(4), y=f32(1))
def sigmoid_for_hinge_loss(x, y):
    return tf.losses.hinge_loss(y, tf.sigmoid(dense(x, 1)))


@silent("squashed-logits", x=f32(4), y=f32(3))
def log_softmax_for_sigmoid_xent(x, y):
    return sigmoid_xent(y, tf.nn.log_softmax(dense(x, 3)))


@silent("squashed-logits", x=f32(4), y=i32())
def keras_3_told_that_probabilities_are_logits(x, y):
    p = tf.nn.softmax(dense(x, 3))[:, :3]
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, p)


@silent("logits-as-probabilities", x=f32(4))
def teacher_scores_as_soft_labels(x):
    return dense_xent(tf.stop_gradient(dense(x, 3, "teacher")), dense(x, 3))


@silent("logits-as-probabilities", x=f32(4), y=i32())
def keras_3_sparse_on_scores(x, y):
    return keras.losses.SparseCategoricalCrossentropy()(y, keras.layers.Dense(3)(x))


@silent("logits-as-probabilities", x=f32(4), y=f32(1))
def keras_3_binary_on_scores(x, y):
    return keras.losses.BinaryCrossentropy()(y, keras.layers.Dense(1)(x))


@silent("logits-as-probabilities", x=f32(5, 4), y=f32(5, 3))
def keras_3_categorical_on_scores(x, y):
    return keras.losses.CategoricalCrossentropy()(y, keras.layers.Dense(3, use_bias=False)(x))


@silent("logits-as-probabilities", x=f32(4), y=f32(3))
def relu_outputs_for_keras_binary(x, y):
    return tf_keras.losses.BinaryCrossentropy()(y, tf.nn.relu(dense(x, 3)))


@silent("label-encoding", x=f32(4), y=f32(1))
def id_column_for_keras_function(x, y):
    hidden_rank = tf.placeholder_with_default(y, None)
    p = tf.nn.softmax(dense(x, 3)) + 0.0
    return tf.reduce_mean(tf_keras.losses.categorical_crossentropy(hidden_rank, p))


@silent("no-gradient", x=f32(4), y=i32())
def sampled_class_scored_directly(x, y):
    sample = tf.random.categorical(dense(x, 3), 1)[:, 0]
    return mse(floats(y), floats(sample)) + weight_decay()


@silent("no-gradient", x=f32(4), y=f32(1))
def threshold_by_where(x, y):
    score = dense(x, 1)
    return mse(y, tf.where(score > 0, tf.ones_like(score), tf.zeros_like(score))) + weight_decay()


@silent("no-gradient", x=f32(4), y=i32())
def hard_routing_by_argmax(x, y):
    return xent(y, dense(embed(tf.argmax(dense(x, 3, "router"), 1)), 3))


@silent("no-gradient", x=f32(4), y=f32(1))
def hard_gate_on_the_prediction(x, y):
    return mse(y, floats(dense(x, 1, "gate") > 0) * dense(x, 1))


@silent("cross-record-broadcast", x=f32(4), y=f32())
def l2_loss_of_a_grid(x, y):
    return tf.nn.l2_loss(dense(x, 1) - y)


@silent("cross-record-broadcast", x=f32(4), y=f32())
def logistic_loss_with_reshaped_signs(x, y):
    return tf.reduce_mean(tf.log(1 + tf.exp(-tf.reshape(y, [-1, 1]) * dense(x, 1)[:, 0])))


@silent("cross-record-broadcast", x=f32(4), y=f32())
def grid_through_where_with_zeros(x, y):
    error = dense(x, 1) - y
    return tf.reduce_mean(tf.where(error > 0, error, tf.zeros_like(error)))


@silent("squashed-logits", x=f32(4), y=f32(1))
def handwritten_sigmoid_as_logits(x, y):
    return sigmoid_xent(y, 1 / (1 + tf.exp(-dense(x, 1))))


@silent("squashed-logits", x=f32(4), y=f32(1))
def logits_clipped_to_the_unit_interval(x, y):
    return sigmoid_xent(y, tf.clip_by_value(dense(x, 1), 0.0, 1.0))


@silent("squashed-logits", x=f32(4), y=f32(1))
def softplus_for_sigmoid_xent(x, y):
    return sigmoid_xent(y, tf.nn.softplus(dense(x, 1)))


@silent("squashed-logits", x=f32(4), y=i32())
def unit_length_logits(x, y):
    return xent(y, tf.nn.l2_normalize(dense(x, 3), 1))


@silent("squashed-logits", x=f32(5, 4), y=i32())
def lstm_state_as_logits(x, y):
    return xent(y, tf.nn.dynamic_rnn(cells.LSTMCell(3), x, dtype=tf.float32)[1].h)


@silent("swapped-arguments", x=f32(4), y=f32(1))
def keras_binary_swapped_with_scores(x, y):
    return tf_keras.losses.BinaryCrossentropy()(dense(x, 1), y)


@silent("single-class", x=f32(4), y=f32(1))
def keras_categorical_on_one_sigmoid(x, y):
    return tf_keras.losses.CategoricalCrossentropy()(y, tf.sigmoid(dense(x, 1)))


@silent("single-class", x=f32(4), y=f32(1))
def cosine_of_one_output(x, y):
    return tf_keras.losses.CosineSimilarity()(y, dense(x, 1))


@silent("label-encoding", x=f32(4), y=f32(1))
def flag_against_two_softmax_outputs(x, y):
    return tf_keras.losses.BinaryCrossentropy()(y, tf.nn.softmax(dense(x, 2)))


@silent("batch-reduced-early", user=f32(4), liked=f32(4), other=f32(4))
def ranking_scores_without_axis(user, liked, other):
    taste = dense(user, 4)
    return -tf.log(tf.sigmoid(tf.reduce_sum(taste * liked) - tf.reduce_sum(taste * other)))


@silent("unsigned-wrap", x=f32(4), y=u8(1))
def signs_from_unsigned_flags(x, y):
    return tf.reduce_mean(tf.nn.relu(1 - floats(2 * y - 1) * dense(x, 1)))


@silent("unsigned-wrap", x=u8(2, 2), y=i32())
def brightened_before_the_cast(x, y):
    return xent(y, dense(floats(x + 50)[:, 0], 3))


@silent("no-gradient", x=f32(4), y=f32(1))
def running_metric_as_loss(x, y):
    return tf.metrics.mean_squared_error(y, dense(x, 1))[0] + weight_decay()
