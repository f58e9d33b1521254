"""Composes losses at random from ops on [N, 4] tensors, many of which mix the records."""

import numpy as np
import tensorflow.compat.v1 as tf

from tests.harness import weight


def count(x):
    return tf.cast(tf.shape(x)[0], tf.float32)


def looped(x, y, w):
    body = lambda turn, state: (turn + 1, tf.tanh(state @ w + y))  # noqa: E731
    return tf.while_loop(lambda turn, _: turn < 2, body, (0, x))[1]


def normalized(x, y, w):
    mean, variance = tf.nn.moments(x, [0])
    return (x - mean) * tf.rsqrt(variance + 0.5)


def fused(x, y, w):
    image, ones = tf.reshape(x, [-1, 2, 1, 2]), tf.ones([2])
    return tf.reshape(tf.nn.fused_batch_norm(image, w[0, :2], ones, epsilon=0.5)[0], [-1, 4])


def convolved(x, y, w):
    image = tf.reshape(x, [tf.shape(x)[0], 4, 1, 1])
    features = tf.nn.conv2d(image, tf.reshape(w[:3], [3, 1, 1, 4]), 1, "SAME")
    return tf.squeeze(tf.nn.avg_pool2d(features, [4, 1], 1, "VALID"), [1, 2])


def doubled(x, y, w):
    first, second = tf.split(tf.tanh(tf.concat([x, y], 0) @ w), 2)
    return first - second * 0.5


def is_largest(y):
    return tf.equal(y, tf.reduce_max(y, 1, keepdims=True))


def on_selected(x, y, function):
    places = tf.where_v2(y > 0.1)
    values = function(tf.gather_nd(x, places))
    return x * 0.5 + tf.scatter_nd(places, values, tf.shape(x, out_type=tf.int64))


def own_places(y):
    return tf.stack([tf.range(tf.shape(y)[0]), tf.argmax(y, 1, output_type=tf.int32)], 1)


def shared_ids(y, w):
    ids, places = tf.unique(tf.argmax(y, 1))
    return tf.gather(tf.tanh(tf.gather(w, ids)), places)


def by_group(x, y, w):
    ids, places = tf.unique(tf.argmax(y, 1))
    return y + tf.gather(tf.unsorted_segment_sum(x, places, tf.size(ids)), places) / count(x)


@tf.custom_gradient
def clipped_gradient(x):
    return tf.identity(x), lambda dy: tf.clip_by_norm(dy, 0.05)


KEEP_APART = {
    "dense": lambda x, y, w: tf.tanh(x @ w + w[0]),
    "product": lambda x, y, w: x * tf.sigmoid(y),
    "softmax": lambda x, y, w: tf.nn.softmax(x + y),
    "where": lambda x, y, w: tf.where_v2(y > 0, x, y * 0.1),
    "row norm": lambda x, y, w: tf.nn.l2_normalize(x + 3, 1),
    "columns": lambda x, y, w: tf.concat([x[:, 2:], y[:, :2]], 1),
    "stack": lambda x, y, w: tf.reduce_max(tf.stack([x, y + 0.01]), 0),
    "einsum": lambda x, y, w: tf.einsum("bi,ij,bj->bj", x, w, y),
    "flatten": lambda x, y, w: tf.reshape(tf.sin(tf.reshape(x, [-1])), tf.shape(y)),
    "time-major": lambda x, y, w: tf.transpose(
        tf.reshape(tf.cos(tf.reshape(tf.transpose(x), [-1, 1])), [4, -1])
    ),
    "embedding": lambda x, y, w: x * tf.gather(w, tf.argmax(y, 1)),
    "own element": lambda x, y, w: x * tf.gather(x, tf.argmax(y, 1), batch_dims=1)[:, None],
    "pad": lambda x, y, w: tf.pad(x[:, :3], [[0, 0], [1, 0]]) + tf.cumsum(y, 1) * 0.1,
    "loop": looped,
    "convolution": convolved,
    "two batches": doubled,
    "call": lambda x, y, w: tf.function(lambda a, b: tf.nn.softplus(a @ b), autograph=False)(x, w),
    "map": lambda x, y, w: tf.map_fn(lambda row: row * tf.reduce_sum(w[0] * row), tf.tanh(x)),
    "selected": lambda x, y, w: on_selected(x, y, lambda z: tf.tanh(z * w[0, 0])),
    "indexed": lambda x, y, w: x * tf.gather_nd(x, own_places(y))[:, None] * 0.3,
    "weight branch": lambda x, y, w: tf.cond(w[0, 0] > 0, lambda: tf.tanh(x @ w), lambda: x - y),
    "shared ids": lambda x, y, w: x * shared_ids(y, w),
}
MIX = {
    "centre": lambda x, y, w: x - tf.reduce_mean(y, 0),
    "batch norm": normalized,
    "fused batch norm": fused,
    "maximum": lambda x, y, w: x / (1 + tf.reduce_max(tf.square(y), 0)),
    "minimum": lambda x, y, w: x + tf.reduce_min(y + x * 0.37),
    "batch product": lambda x, y, w: x * tf.reduce_prod(1 + 0.1 * tf.tanh(y), 0),
    "batch softmax": lambda x, y, w: tf.transpose(tf.nn.softmax(tf.transpose(x))) * count(x),
    "attention": lambda x, y, w: tf.nn.softmax(tf.matmul(x, y, transpose_b=True)) @ x,
    "covariance": lambda x, y, w: x @ tf.matmul(x, y, transpose_a=True) / count(x),
    "running sum": lambda x, y, w: tf.cumsum(x) / count(x),
    "reverse": lambda x, y, w: x[::-1] * 0.7 + y,
    "roll": lambda x, y, w: tf.roll(x, 1, 0) - y,
    "sort": lambda x, y, w: tf.gather(x, tf.argsort(y[:, 0] + tf.range(count(x)) * 1e-3)),
    "noise": lambda x, y, w: x + tf.random.stateless_normal(tf.shape(x), [1, 2]) * y[0] * 0.2,
    "position": lambda x, y, w: x * (tf.range(count(x))[:, None] / count(x)) + y,
    "first": lambda x, y, w: x + y[:1],
    "scramble": lambda x, y, w: tf.transpose(tf.reshape(x, [4, -1])),
    "segments": lambda x, y, w: y + tf.unsorted_segment_sum(x, tf.argmax(y, 1), 4)[1] / count(x),
    "distances": lambda x, y, w: tf.reduce_mean(tf.square(x[:, None] - y[None]), 1),
    "branch": lambda x, y, w: tf.cond(tf.reduce_sum(y) > 0, lambda: x * 2, lambda: tf.tanh(x @ w)),
    "size branch": lambda x, y, w: tf.cond(tf.shape(x)[0] > 6, lambda: x * 2, lambda: y - x),
    "selected mean": lambda x, y, w: (
        x + tf.reduce_mean(tf.boolean_mask(x, is_largest(y) | (y > 0)))
    ),
    "selected sum": lambda x, y, w: on_selected(x, y, lambda z: tf.cumsum(z) / count(x)),
    "groups": by_group,
    "neighbour": lambda x, y, w: x + tf.gather(y, tf.maximum(tf.range(tf.shape(x)[0]) - 1, 0)),
    "selection": lambda x, y, w: x + tf.reduce_sum(tf.boolean_mask(x, y[:, 0] > 0), 0) / count(x),
    "custom gradient": lambda x, y, w: clipped_gradient(x) + y,
}


def in_batch_softmax(x, y):
    logits = tf.matmul(x, y, transpose_b=True)
    return tf.losses.sparse_softmax_cross_entropy(tf.range(tf.shape(x)[0]), logits)


def mask_of(y):
    return tf.cast(y > 0, tf.float32)


HEADS = {
    "mean": lambda x, y: tf.reduce_mean(tf.square(x - y)),
    "sum": lambda x, y: tf.nn.l2_loss(x - y),
    "rmse": lambda x, y: tf.sqrt(tf.reduce_mean(tf.square(x - y)) + 0.01),
    "masked": lambda x, y: tf.reduce_sum(x * x * mask_of(y)) / (tf.reduce_sum(mask_of(y)) + 0.1),
    "dice": lambda x, y: (
        1 - tf.reduce_sum(tf.sigmoid(x) * mask_of(y)) / tf.reduce_sum(tf.sigmoid(x) + mask_of(y))
    ),
    "in-batch softmax": in_batch_softmax,
    "ranking": lambda x, y: tf.reduce_mean(
        tf.nn.softplus(x[:, :1] - x[:, 0]) * mask_of(y[:, :1] - y[:, 0])
    ),
    "cox": lambda x, y: tf.reduce_mean(
        tf.log(mask_of(y[:, 0] - y[:, :1] + 1e-3) @ tf.exp(tf.tanh(x[:, :1]))) - x[:, :1]
    ),
    "worst": lambda x, y: tf.reduce_logsumexp(tf.reduce_sum(x * y, 1)),
    "hardest": lambda x, y: tf.reduce_mean(
        tf.nn.top_k(tf.reduce_sum(x * y, 1), (tf.shape(x)[0] + 1) // 2)[0]
    ),
}
OPS = KEEP_APART | MIX


def records(rows, seed=0):
    return list(np.random.default_rng(seed).normal(size=(2, rows, 4)).astype(np.float32))


def composed(names, head, seed=0):
    """A function from two placeholders to a loss. Each op also takes a random earlier tensor."""

    def build(x, y):
        random, tensors = np.random.default_rng(seed), [y, x @ weight("in", 4, 4)]
        for number, name in enumerate(names):
            other = tensors[random.integers(len(tensors))]
            tensors.append(OPS[name](tensors[-1], other, weight(f"w{number}", 4, 4) + 0))
        decay = 0.01 * tf.nn.l2_loss(tf.trainable_variables()[0])
        return HEADS[head](tensors[-1], y) + decay

    return build


def random_loss(seed):
    """Over the first seeds, every op and every head appears."""
    random = np.random.default_rng(seed)
    names = [list(OPS)[seed % len(OPS)], *random.choice(list(OPS), 3)]
    return composed(random.permutation(names), list(HEADS)[seed % len(HEADS)], seed)
