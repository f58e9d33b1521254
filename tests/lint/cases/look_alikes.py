"""Correct graphs that look like the mistakes that the rules are after."""

import tensorflow.compat.v1 as tf
import tf_keras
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
    xent,
)
from .registry import f32, i32, sound, u8


@sound(x=f32(4), y=f32(1))
def ranknet_on_columns(x, y):
    score = dense(x, 1)
    better = floats(y > tf.transpose(y))
    return tf.reduce_mean(better * tf.nn.softplus(tf.transpose(score) - score))


@sound(x=f32(4), y=f32())
def ranking_by_implicit_broadcast(x, y):
    score = dense(x, 1)
    return tf.reduce_mean(tf.nn.relu(1 - tf.sign(y[:, None] - y) * (score - score[:, 0])))


@sound(x=f32(4), y=f32())
def auc_with_positive_and_negative_masks(x, y):
    score = dense(x, 1)[:, 0]
    return tf.reduce_mean(tf.sigmoid(score - score[:, None]) * y[:, None] * (1 - y))


@sound(noise=f32(2), real=f32(3))
def chamfer_distance(noise, real):
    distance = tf.reduce_sum(tf.square(dense(noise, 3)[:, None] - real), -1)
    return tf.reduce_mean(tf.reduce_min(distance, 0)) + tf.reduce_mean(tf.reduce_min(distance, 1))


@sound(noise=f32(2), real=f32(3))
def energy_distance(noise, real):
    fake = dense(noise, 3)
    return 2 * tf.reduce_mean(tf.abs(fake[:, None] - real)) - tf.reduce_mean(
        tf.abs(fake[:, None] - fake)
    )


@sound(noise=f32(2), real=f32(3))
def kernel_density(noise, real):
    distance = tf.reduce_sum(tf.square(real[:, None] - dense(noise, 3)), -1)
    return -tf.reduce_mean(tf.log(tf.reduce_mean(tf.exp(-distance), 1) + 1e-8))


@sound(x=f32(4), y=f32())
def grid_with_both_axes_added(x, y):
    return tf.reduce_mean(tf.abs(dense(x, 1)[:, 0][:, None] - y[None, :]))


@sound(x=f32(4), y=f32(3))
def distances_by_expansion_of_the_square(x, y):
    z = dense(x, 3)
    squares = tf.reduce_sum(z * z, 1, keepdims=True) + tf.reduce_sum(y * y, 1)
    return xent(tf.range(tf.shape(x)[0]), 2 * tf.matmul(z, y, transpose_b=True) - squares)


@sound(x=f32(4), y=i32())
def batch_hard_triplets(x, y):
    z = tf.nn.l2_normalize(dense(x, 3), 1)
    distance = 2 - 2 * tf.matmul(z, z, transpose_b=True)
    same = floats(tf.equal(tf.expand_dims(y, 0), tf.expand_dims(y, 1)))
    gap = tf.reduce_max(distance * same, 1) - tf.reduce_min(distance + 4 * same, 1)
    return tf.reduce_mean(tf.nn.relu(gap + 0.2))


@sound(left=f32(4), right=f32(4))
def symmetric_contrastive(left, right):
    a, b = (tf.nn.l2_normalize(dense(x, 3, n), 1) for x, n in ((left, "a"), (right, "b")))
    logits = tf.einsum("id,jd->ij", a, b) / 0.1
    eye = tf.eye(tf.shape(left)[0])
    return dense_xent(eye, logits) - tf.reduce_mean(eye * tf.nn.log_softmax(logits, axis=0))


@sound(left=f32(4), right=f32(4))
def simclr(left, right):
    z, n = dense(tf.concat([left, right], 0), 3), tf.shape(left)[0]
    logits = tf.matmul(z, z, transpose_b=True) - 1e9 * tf.eye(2 * n)
    return xent(tf.concat([tf.range(n, 2 * n), tf.range(n)], 0), logits)


@sound(left=f32(4), right=f32(4))
def barlow_twins(left, right):
    a, b = dense(left, 3, "a"), dense(right, 3, "b")
    a, b = a - tf.reduce_mean(a, 0), b - tf.reduce_mean(b, 0)
    return mse(tf.eye(3), tf.matmul(a, b, transpose_a=True) / floats(tf.shape(a)[0]))


@sound(x=f32(4), y=i32(), z=f32(1))
def sum_of_column_and_vector_then_mean(x, y, z):
    return tf.reduce_mean(each_xent(y, dense(x, 3)) + 0.5 * tf.square(dense(x, 1, "z") - z))


@sound(x=f32(4), y=f32())
def keras_mse_class_lines_axes_up(x, y):
    return tf_keras.losses.MeanSquaredError()(y, dense(x, 1))


@sound(x=f32(4), y=i32(), weight=f32(1))
def tf_losses_squeezes_weights(x, y, weight):
    return tf.losses.sparse_softmax_cross_entropy(y, dense(x, 3), weights=weight)


@sound(x=f32(4), y=f32(3), weight=f32(1))
def weight_column_before_the_one_hot(x, y, weight):
    return -tf.reduce_mean(weight * tf.nn.log_softmax(dense(x, 3)) * y)


@sound(x=f32(4), y=i32(), outlier=f32(1))
def outlier_exposure(x, y, outlier):
    logits = dense(x, 3)
    return xent(y, logits) - tf.reduce_mean(outlier * tf.nn.log_softmax(logits))


@sound(x=f32(4), mask=f32(1))
def masked_entropy(x, mask):
    p = tf.nn.softmax(dense(x, 3))
    return -tf.reduce_mean(mask * (p * tf.log(p)))


@sound(x=f32(4), y=i32(), reward=f32())
def reward_minus_mean_value(x, y, reward):
    baseline = tf.reduce_mean(dense(x, 1, "value"))
    return tf.reduce_mean(each_xent(y, dense(x, 3)) * (reward - baseline))


@sound(x=f32(4), y=f32(1))
def calibration_penalty(x, y):
    p = dense(x, 1)
    drift = tf.square(tf.reduce_mean(p) - tf.reduce_mean(y)) + tf.abs(tf.reduce_mean(p - y))
    return mse(y, p) + drift


@sound(x=f32(4), y=f32())
def negative_correlation(x, y):
    p = dense(x, 1)[:, 0]
    p, y = p - tf.reduce_mean(p), y - tf.reduce_mean(y)
    return -tf.reduce_sum(p * y) / (tf.norm(p) * tf.norm(y) + 1e-6)


@sound(x=f32(4), y=f32())
def concordance_correlation(x, y):
    p = dense(x, 1)[:, 0]
    (mp, vp), (my, vy) = tf.nn.moments(p, [0]), tf.nn.moments(y, [0])
    return 1 - 2 * tf.reduce_mean((p - mp) * (y - my)) / (vp + vy + tf.square(mp - my))


@sound(x=f32(4, 4, 1), y=f32(4, 4, 1))
def log_dice(x, y):
    p = tf.sigmoid(conv(x, 1))
    return tf.log(tf.reduce_sum(p + y)) - tf.log(tf.reduce_sum(p * y))


@sound(source=f32(4), other=f32(4), y=i32())
def domain_means_matched(source, other, y):
    w = tf.get_variable("w", [4, 5])
    a, b = tf.matmul(source, w), tf.matmul(other, w)
    return xent(y, dense(a, 3)) + mse(tf.reduce_mean(a, 0), tf.reduce_mean(b, 0))


@sound(x=f32(4))
def sparse_autoencoder(x):
    code = tf.sigmoid(dense(x, 3, "code"))
    rate = tf.reduce_mean(code, 0)
    return mse(x, dense(code, 4)) - tf.reduce_sum(0.1 * tf.log(rate) + 0.9 * tf.log(1 - rate))


@sound(x=f32(4), y=i32())
def soft_capped_logits(x, y):
    return xent(y, 30 * tf.tanh(dense(x, 3) / 30))


@sound(x=f32(4), y=i32())
def tanh_with_learned_scale(x, y):
    return xent(y, tf.tanh(dense(x, 3)) * tf.get_variable("scale", []))


@sound(x=f32(4, 4, 1), y=i32())
def squeezenet_head(x, y):
    return xent(y, tf.reduce_mean(tf.nn.relu(conv(x, 3)), [1, 2]))


@sound(x=f32(4), y=f32(1), box=f32(2))
def squashed_box_beside_raw_score(x, y, box):
    packed = tf.concat([tf.sigmoid(dense(x, 2, "box")), dense(x, 1)], 1)
    return mse(box, packed[..., :2]) + sigmoid_xent(y, packed[..., -1:])


@sound(x=f32(5, 4), y=i32())
def tanh_attention_scores(x, y):
    attention = tf.nn.softmax(tf.tanh(dense(x, 1, "score"))[..., 0])
    return xent(y, dense(tf.einsum("nt,ntd->nd", attention, x), 3))


@sound(x=f32(4), y=f32(1))
def logit_of_a_probability(x, y):
    p = tf.clip_by_value(tf.sigmoid(dense(x, 1)), 1e-6, 1 - 1e-6)
    return sigmoid_xent(y, tf.log(p / (1 - p)))


@sound(x=f32(4), y=f32(1))
def focal_loss(x, y):
    p = tf.sigmoid(dense(x, 1))
    return -tf.reduce_mean(y * (1 - p) ** 2 * tf.log(p) + (1 - y) * p**2 * tf.log(1 - p))


@sound(x=f32(4), y=f32(1))
def rescaled_tanh_as_probability(x, y):
    return tf.losses.log_loss(y, (tf.tanh(dense(x, 1)) + 1) / 2)


@sound(x=f32(4), y=f32(1))
def poisson_and_log_error(x, y):
    score = dense(x, 1)
    poisson = tf_keras.losses.Poisson()(y, tf.nn.softplus(score))
    return poisson + tf_keras.losses.MeanSquaredLogarithmicError()(y, score)


@sound(x=f32(4), y=f32(3))
def noisy_label_transition(x, y):
    transition = tf.nn.softmax(tf.get_variable("transition", [3, 3]))
    return -tf.reduce_mean(y * tf.log(tf.matmul(tf.nn.softmax(dense(x, 3)), transition)))


@sound(x=f32(4), y=f32(3))
def symmetric_cross_entropy(x, y):
    p = tf.nn.softmax(dense(x, 3))
    return -tf.reduce_mean(y * tf.log(p) + p * tf.log(tf.clip_by_value(y, 1e-4, 1)))


@sound(x=f32(4), teacher=f32(3))
def reverse_kl_to_stored_logits(x, teacher):
    logits = dense(x, 3)
    p = tf.nn.softmax(logits)
    return dense_xent(p, teacher) - dense_xent(p, logits)


@sound(x=f32(4), y=f32(1), views=f32(1))
def weighted_by_log_of_views(x, y, views):
    return tf.reduce_mean(tf.log(views + 2) * tf.square(dense(x, 1) - y))


@sound(x=f32(4), y=f32(1))
def mixture_density(x, y):
    log_weight = tf.nn.log_softmax(dense(x, 3, "weight"))
    spread = dense(x, 3, "spread")
    log_density = -0.5 * tf.square((y - dense(x, 3)) * tf.exp(-spread)) - spread
    return -tf.reduce_mean(tf.reduce_logsumexp(log_weight + log_density, 1))


@sound(x=f32(4))
def pseudo_labels_from_a_teacher(x):
    teacher = tf.nn.softmax(dense(x, 3, "teacher"))
    confident = floats(tf.reduce_max(teacher, 1) > 0.4)
    return tf.reduce_mean(confident * each_xent(tf.argmax(teacher, 1), dense(x, 3)))


@sound(x=f32(4), y=i32())
def frozen_backbone(x, y):
    return xent(y, dense(tf.stop_gradient(tf.nn.relu(dense(x, 5, "backbone"))), 3))


@sound(x=f32(4), y=i32())
def fixed_random_hashing(x, y):
    planes = tf.get_variable("planes", [4, 6], trainable=False)
    return xent(y, dense(tf.sign(tf.matmul(x, planes)), 3))


@sound(x=f32(4), y=i32())
def sign_with_custom_gradient(x, y):
    binarise = tf.custom_gradient(lambda h: (tf.sign(h), lambda grad: grad))
    return xent(y, dense(binarise(dense(x, 5, "hidden")), 3))


@sound(x=f32(4), y=f32(1))
def round_with_overridden_gradient(x, y):
    score = dense(x, 1)
    with tf.get_default_graph().gradient_override_map({"Round": "Identity"}):
        return mse(y, tf.round(score))


@sound(x=f32(4))
def vector_quantiser(x):
    z, book = dense(x, 2, "code"), tf.get_variable("book", [5, 2])
    nearest = tf.gather(book, tf.argmin(tf.reduce_sum(tf.square(z[:, None] - book), -1), 1))
    rebuilt = dense(z + tf.stop_gradient(nearest - z), 4)
    return mse(x, rebuilt) + mse(tf.stop_gradient(z), nearest) + mse(z, tf.stop_gradient(nearest))


@sound(state=f32(4), after=f32(4), action=i32(), reward=f32())
def double_dqn(state, after, action, reward):
    w = tf.get_variable("w", [4, 3])
    best = tf.argmax(tf.matmul(after, w), 1)
    later = tf.gather(dense(after, 3, "target"), best, batch_dims=1)
    now = tf.reduce_sum(tf.matmul(state, w) * tf.one_hot(action, 3), 1)
    return tf.losses.huber_loss(tf.stop_gradient(reward + 0.9 * later), now)


@sound(x=f32(4), y=i32())
def reinforce_with_sampled_action(x, y):
    logits = dense(x, 3)
    action = tf.random.categorical(logits, 1, tf.int32)[:, 0]
    return tf.reduce_mean(each_xent(action, logits) * (floats(tf.equal(action, y)) - 0.5))


@sound(x=f32(4), y=i32())
def top_k_routing(x, y):
    gates, chosen = tf.nn.top_k(tf.nn.softmax(dense(x, 4, "gate")), 2)
    experts = tf.reshape(dense(x, 12), [-1, 4, 3])
    return xent(y, tf.reduce_sum(gates[..., None] * tf.gather(experts, chosen, batch_dims=1), 1))


@sound(x=f32(4), y=i32())
def more_weight_on_wrong_records(x, y):
    logits = dense(x, 3)
    wrong = floats(tf.not_equal(tf.argmax(logits, 1, output_type=tf.int32), y))
    return tf.reduce_mean((1 + wrong) * each_xent(y, logits))


@sound(x=f32(4), y=f32(1))
def gradient_penalty(x, y):
    score = dense(tf.tanh(dense(x, 5, "hidden")), 1)
    slope = tf.norm(tf.gradients(score, x)[0], axis=1)
    return mse(y, score) + mse(1.0, slope)


@sound(x=f32(4), y=i32())
def adversarial_training(x, y):
    w = tf.get_variable("w", [4, 3])
    clean = xent(y, tf.matmul(x, w))
    return clean + xent(y, tf.matmul(x + 0.1 * tf.sign(tf.gradients(clean, x)[0]), w))


@sound(x=f32(5, 4), y=i32(5))
def both_sides_flattened_time_major(x, y):
    rows = tf.concat(tf.unstack(x, axis=1), 0)
    return xent(tf.reshape(tf.transpose(y), [-1]), dense(rows, 3))


@sound(x=f32(5, 4), y=i32())
def split_into_steps_after_transpose(x, y):
    steps = tf.split(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 4]), 5)
    outputs, _ = tf.nn.static_rnn(cells.BasicRNNCell(3), steps, dtype=tf.float32)
    return xent(y, dense(outputs[-1], 3))


@sound(x=f32(5, 4), y=f32(5, 4))
def both_sides_scrambled_alike(x, y):
    return mse(tf.reshape(y, [5, -1, 4]), tf.reshape(dense(x, 4), [5, -1, 4]))


@sound(x=f32(5, 4), y=f32(5, 4))
def scrambled_and_restored(x, y):
    return mse(y, tf.reshape(dense(tf.reshape(x, [5, -1, 4]), 4), [-1, 5, 4]))


@sound(x=f32(2, 4), y=i32())
def crops_with_repeated_labels(x, y):
    return xent(tf.repeat(y, 2), dense(tf.reshape(x, [-1, 4]), 3))


@sound(left=f32(4), right=f32(4), y=f32())
def towers_run_as_one_batch(left, right, y):
    both = dense(tf.concat([left, right], 0), 3)
    a, b = tf.split(both, 2)
    pair = tf.reshape(both, [2, -1, 3])
    return mse(y, tf.reduce_sum(a * b + pair[0] * pair[1], 1))


@sound(x=f32(4), y=f32(3))
def mixup_by_shuffled_rows(x, y):
    order = tf.random_shuffle(tf.range(tf.shape(x)[0]))
    share = tf.random_uniform([tf.shape(x)[0], 1])
    blend = lambda t: share * t + (1 - share) * tf.gather(t, order)  # noqa: E731
    return dense_xent(blend(y), dense(blend(x), 3))


@sound(x=f32(4), y=i32())
def negatives_by_rolling_the_batch(x, y):
    z, item = dense(x, 4), embed(y)
    gap = tf.reduce_sum(z * (item - tf.roll(item, 1, 0)), 1)
    return tf.reduce_mean(tf.nn.softplus(-gap))


@sound(query=f32(1, 4), context=f32(1, 4), y=i32())
def attention_to_one_token(query, context, y):
    scores = tf.matmul(dense(query, 4, "q"), dense(context, 4, "k"), transpose_b=True)
    return xent(y, dense((query + tf.matmul(tf.nn.softmax(scores), context))[:, 0], 3))


@sound(x=f32(4), y=i32())
def squeeze_guarded_by_the_batch_size(x, y):
    logits = dense(x, 3)
    many = tf.shape(x)[0] > 1
    return tf.cond(many, lambda: xent(tf.squeeze(y[:, None]), logits), lambda: xent(y, logits))


@sound(x=f32(4), y=i32())
def top_k_capped_by_the_batch_size(x, y):
    each = each_xent(y, dense(x, 3))
    return tf.reduce_mean(tf.nn.top_k(each, tf.minimum(5, tf.size(each))).values)


@sound(x=f32(4), y=i32())
def masked_rows_guarded_by_their_count(x, y):
    logits, labels = tf.boolean_mask(dense(x, 3), y > 0), tf.boolean_mask(y, y > 0)
    some = tf.size(labels) > 0
    return tf.cond(
        some, lambda: tf.losses.sparse_softmax_cross_entropy(labels, logits), lambda: 0.0
    )


@sound(x=f32(4), y=i32())
def padded_to_an_even_batch(x, y):
    rows = tf.shape(x)[0]
    halves = tf.split(tf.pad(x, [[0, rows % 2], [0, 0]]), 2)
    return xent(y, dense(tf.concat(halves, 0)[:rows], 3))


@sound(x=f32(4), y=i32())
def assertions_that_hold(x, y):
    checks = [
        tf.assert_equal(tf.shape(x)[0], tf.shape(y)[0]),
        tf.assert_rank(tf.squeeze(x[:, None], 1), 2),
        tf.assert_less(y, 3),
        tf.debugging.assert_shapes([(x, ("N", 4)), (y, ("N",))]),
    ]
    with tf.control_dependencies(checks):
        return xent(y, dense(x, 3))


@sound(x=f32(4), y=i32())
def function_with_an_unread_result(x, y):
    kept, _ = tf.function(lambda x: (x, tf.reshape(x, [7, 4])))(x)
    return xent(y, dense(kept, 3))


@sound(x=u8(4), mask=u8(4), y=u8())
def unsigned_arithmetic_that_cannot_wrap(x, mask, y):
    spread = tf.maximum(x, mask) - tf.minimum(x, mask)
    features = floats(255 - x) + floats(x * mask) + floats(spread) + floats(x // 2 + mask // 2)
    return xent(tf.cast(y, tf.int32), dense(features - 128, 3))


@sound(low=f32(None, None, 1), high=f32(None, None, 1))
def super_resolution(low, high):
    large = tf.depth_to_space(conv(low, 4), 2)
    return mse(high, large[:, : tf.shape(high)[1], : tf.shape(high)[2]])


@sound(x=f32(None, None, 1), y=i32(None, None))
def unet_that_needs_even_sizes(x, y):
    top = conv(x, 2)
    up = tf.depth_to_space(conv(pool(top), 8, "low"), 2)
    return xent(y, conv(tf.concat([top, up], -1), 3, "out"))


@sound(x=f32(None, None, 1), y=i32())
def open_image_flattened_to_one_size(x, y):
    return xent(y, dense(tf.reshape(pool(conv(x, 2)), [-1, 3 * 3 * 2]), 3))


@sound(x=f32(None, 4), y=i32())
def open_length_that_must_equal_the_width(x, y):
    mixed = tf.matmul(x, x, transpose_b=True) + dense(x, 6, "mix")
    return xent(y, tf.matmul(tf.reduce_mean(mixed, 1), tf.get_variable("w", [6, 3])))


@sound(x=f32(4), y=f32(3))
def label_proportions(x, y):
    return mse(tf.reduce_mean(y, 0), tf.reduce_mean(tf.nn.softmax(dense(x, 3)), 0))


@sound(left=f32(4), right=f32(4))
def sinkhorn_targets(left, right):
    codes = tf.exp(dense(left, 3, "left"))
    codes /= tf.reduce_sum(codes, 0, keepdims=True)
    codes /= tf.reduce_sum(codes, 1, keepdims=True)
    return dense_xent(tf.stop_gradient(codes), dense(right, 3))


@sound(x=f32(4), y=f32(2))
def two_lists_ranked_over_the_batch(x, y):
    return -tf.reduce_mean(y / tf.reduce_sum(y, 0) * tf.nn.log_softmax(dense(x, 2), 0))


@sound(x=f32(4), y=i32())
def records_weighed_by_a_softmax_of_their_losses(x, y):
    each = each_xent(y, dense(x, 3))
    return tf.reduce_sum(tf.nn.softmax(each) * each)


@sound(x=f32(4), y=i32())
def hardest_record_alone(x, y):
    logits = dense(x, 3)
    worst = tf.argmax(each_xent(y, logits), output_type=tf.int32)
    return xent(y[worst][None], logits[worst][None])


@sound(a=u8(4), b=u8(4), y=i32())
def unsigned_distance_by_where(a, b, y):
    return xent(y, dense(floats(tf.where(a > b, a - b, b - a)), 3))


@sound(x=f32(4), y=f32(3))
def ordinal_regression(x, y):
    below = tf.sigmoid(tf.constant([-9.0, -1.0, 1.0, 9.0]) - dense(x, 1))
    return -tf.reduce_mean(y * tf.log(below[:, 1:] - below[:, :-1]))


@sound(x=f32(None, 4), y=i32(None), length=i32())
def mask_without_maxlen_on_trimmed_steps(x, y, length):
    each = each_xent(y, dense(x, 3))[:, : tf.reduce_max(length)]
    return tf.reduce_mean(each * tf.sequence_mask(length, dtype=tf.float32))


@sound(x=f32(4), y=f32(3))
def in_batch_softmax_by_hand(x, y):
    scores = tf.exp(tf.matmul(dense(x, 3), y, transpose_b=True))
    own = tf.exp(tf.reduce_sum(dense(x, 3, "own") * y, 1))
    return -tf.reduce_mean(tf.log(own / tf.reduce_sum(scores, 1)))


@sound(x=f32(4), y=f32(3))
def ranking_hinge_against_other_labels(x, y):
    z = dense(x, 3)
    own = tf.reduce_sum(z * y, 1, keepdims=True)
    return tf.reduce_mean(tf.nn.relu(0.2 - own + tf.matmul(z, y, transpose_b=True)))


@sound(x=f32(4), y=i32())
def in_batch_items_gathered_from_all_scores(x, y):
    return xent(tf.range(tf.size(y)), tf.gather(dense(x, 3), y, axis=1))


@sound(x=f32(4), y=i32())
def bpr_on_gathered_scores(x, y):
    logits = dense(x, 3)
    own = tf.gather(logits, y[:, None], batch_dims=1)
    return tf.reduce_mean(tf.nn.softplus(tf.gather(logits, y, axis=1) - own))


@sound(x=f32(5, 4), y=i32())
def rnn_for_each_record_in_map_fn(x, y):
    w, u = tf.get_variable("w", [4, 3]), tf.get_variable("u", [3, 3])

    def encode(steps):
        step = lambda h, row: tf.tanh(tf.matmul(row[None], w) + tf.matmul(h, u))  # noqa: E731
        return tf.foldl(step, steps, tf.zeros([1, 3]))[0]

    return xent(y, dense(tf.map_fn(encode, x), 3))


@sound(x=f32(4), reward=f32(), y=i32())
def discounted_returns_along_the_batch(x, reward, y):
    returns = tf.scan(lambda later, now: now + 0.9 * later, reward, reverse=True)
    return tf.reduce_mean(each_xent(y, dense(x, 3)) * returns)


@sound(x=f32(4), y=f32(1))
def relu_as_a_poisson_rate(x, y):
    return tf_keras.losses.Poisson()(y, tf.nn.relu(dense(x, 1)))


@sound(x=f32(4), y=f32(3))
def relu_scores_normalised_by_their_sum(x, y):
    return tf_keras.losses.CategoricalCrossentropy()(y, tf.nn.relu(dense(x, 3)) + 1e-3)


@sound(x=f32(4), y=f32(1))
def relu_capped_as_a_hard_sigmoid(x, y):
    return tf_keras.losses.BinaryCrossentropy()(y, tf.nn.relu6(dense(x, 1) + 3) / 6)


@sound(x=f32(None, None, 1))
def open_image_rebuilt_at_one_size(x):
    rebuilt = tf.reshape(dense(tf.reshape(x, [-1, 36]), 36), [-1, 36, 1])
    return mse(tf.reshape(x, [tf.shape(x)[0], -1, 1]), rebuilt)


@sound(x=f32(4), y=i32())
def scaled_cosine_logits(x, y):
    return xent(y, 16 * tf.nn.l2_normalize(dense(x, 3), 1))


@sound(x=f32(4), y=i32())
def gated_and_widely_clipped_logits(x, y):
    return xent(y, tf.clip_by_value(tf.sigmoid(dense(x, 3, "gate")) * dense(x, 3), -30.0, 30.0))


@sound(x=f32(4), y=f32(1))
def records_chosen_by_another_net(x, y):
    return tf.reduce_mean(floats(dense(x, 1, "judge") > 0) * tf.square(dense(x, 1) - y))


@sound(x=f32(4), y=f32())
def diagonal_of_a_grid(x, y):
    return tf.reduce_mean(tf.square(dense(x, 1) - y) * tf.eye(tf.shape(y)[0]))


@sound(x=f32(4), price=f32(1), y=f32(1))
def elasticity_times_log_price(x, price, y):
    return mse(y, dense(x, 1) * tf.log(tf.maximum(price, 0.01)))
