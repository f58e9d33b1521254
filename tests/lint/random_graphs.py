"""Random small graphs whose shapes depend on the batch size alone, never on the data."""

import random

import tensorflow.compat.v1 as tf

OPS = []


def op(function):
    OPS.append(function)
    return function


def random_graph(seed):
    """Two inputs, and a scalar made from them by a few ops that TensorFlow agreed to build."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4]) for _ in range(rng.randint(0, 3))]
    other = shape if rng.random() < 0.5 else [rng.choice([1, 2, 3]) for _ in shape[1:]]
    recipe = []
    for _ in range(rng.randint(1, 5)):
        longer = [*recipe, rng.random()]
        try:
            with tf.Graph().as_default():  # a refused op can leave half a loop behind
                build((shape, other), longer)
        except (ValueError, IndexError, TypeError, tf.errors.InvalidArgumentError):
            continue
        recipe = longer
    return build((shape, other), recipe)


def build(shapes, recipe):
    inputs = [tf.placeholder(tf.float32, [None, *record]) for record in shapes]
    tensors = list(inputs)
    for rng in map(random.Random, recipe):
        x, y = rng.choice(tensors[-2:] + tensors[-1:]), rng.choice(tensors)
        if rng.random() < 0.3:
            x = tf.placeholder_with_default(x, None)  # hides the shape from TensorFlow's own check
        tensors.append(rng.choice(OPS)(rng, x, y))
    return inputs, tf.reduce_sum(tensors[-1])


def axis(rng):
    return rng.choice([0, 0, 1, 1, 2, -1])


def size(rng, y):
    """A size: a constant, or arithmetic on the rows of ``y``."""
    rows = tf.shape(y)[0]
    makers = [lambda: rng.randint(1, 4)] * 3 + [lambda: rows] * 2
    makers += [lambda: 2 * rows, lambda: rows // 2 + 1, lambda: tf.minimum(rows, 2)]
    return rng.choice(makers)()


@op
def elementwise(rng, x, y):
    return rng.choice([tf.add, tf.multiply, tf.squared_difference, tf.maximum])(x, y)


@op
def with_constant(rng, x, y):
    return x + tf.ones([rng.randint(1, 4) for _ in range(rng.randint(1, 2))])


@op
def squeeze(rng, x, y):
    return tf.squeeze(x, rng.choice([None, None, [axis(rng)]]))


@op
def expand(rng, x, y):
    return tf.expand_dims(x, axis(rng))


@op
def reshape(rng, x, y):
    target = [size(rng, y) for _ in range(rng.randint(0, 2))]
    target.insert(rng.randint(0, len(target)), rng.choice([-1, -1, size(rng, y)]))
    return tf.reshape(x, rng.choice([target, target, tf.shape(y)]))


@op
def transpose(rng, x, y):
    return tf.transpose(x)


@op
def reduce(rng, x, y):
    return rng.choice([tf.reduce_sum, tf.reduce_mean])(x, axis(rng), keepdims=rng.random() < 0.4)


@op
def join(rng, x, y):
    return rng.choice([tf.concat, tf.stack])([x, y], axis(rng))


@op
def split(rng, x, y):
    return rng.choice([tf.split(x, 2, axis(rng)), tf.unstack(x, 2, axis(rng))])[1]


@op
def index(rng, x, y):
    parts = [slice(None), slice(1, None), slice(None, -1), slice(None, None, 2), 0, -1, 2, None]
    parts.append(slice(None, size(rng, y)))
    return x[tuple(rng.choice(parts) for _ in range(rng.randint(1, 2)))]


@op
def window(rng, x, y):
    return tf.slice(x, tf.zeros_like(tf.shape(x)), tf.shape(y))


@op
def gather(rng, x, y):
    return tf.gather(x, tf.range(size(rng, y)), axis=axis(rng))


@op
def tile(rng, x, y):
    return tf.tile(x, tf.concat([[size(rng, y)], tf.ones_like(tf.shape(x)[1:])], 0))


@op
def fill(rng, x, y):
    return x + tf.zeros([size(rng, y) for _ in range(rng.randint(1, 2))])


@op
def broadcast(rng, x, y):
    return tf.broadcast_to(x, tf.shape(y))


@op
def matmul(rng, x, y):
    return tf.matmul(x, y, transpose_a=rng.random() < 0.3, transpose_b=rng.random() < 0.5)


@op
def contract(rng, x, y):
    return tf.tensordot(x, y, [[-1], [rng.choice([0, -1])]])


@op
def choose(rng, x, y):
    return rng.choice([tf.where, tf.where_v2])(y > 0, x, -x)


@op
def add_n(rng, x, y):
    return tf.add_n([x, y])


@op
def top_k(rng, x, y):
    return tf.nn.top_k(x, size(rng, y)).values


@op
def convolve(rng, x, y):
    return tf.nn.conv2d(x, tf.ones([1, 1, rng.randint(1, 3), 2]), rng.randint(1, 2), "SAME")


@op
def bias(rng, x, y):
    return tf.nn.bias_add(x, tf.ones([size(rng, y)]))


@op
def cross_entropy(rng, x, y):
    if rng.random() < 0.4:
        return tf.nn.softmax_cross_entropy_with_logits_v2(y, x)
    labels = tf.zeros_like(y, tf.int32)
    if rng.random() < 0.5:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x)
    return tf.losses.sparse_softmax_cross_entropy(labels, x, reduction="none")


@op
def asserted(rng, x, y):
    check = rng.choice([tf.assert_equal, tf.assert_less_equal])(tf.shape(x)[0], size(rng, y))
    with tf.control_dependencies([check]):
        return tf.identity(x)


@op
def branch(rng, x, y):
    first, second = rng.choice(OPS), rng.choice(OPS)
    many = tf.shape(y)[0] > rng.randint(1, 3)
    return tf.cond(many, lambda: first(rng, x, y), lambda: second(rng, y, x))


@op
def loop(rng, x, y):
    body, turns = rng.choice(OPS), size(rng, y)
    return tf.while_loop(
        lambda turn, _: turn < turns,
        lambda turn, value: (turn + 1, body(rng, value, y)),
        [0, x],
        [tf.TensorShape([]), tf.TensorShape(None)],
    )[1]


@op
def mapped(rng, x, y):
    body = rng.choice([elementwise, with_constant, squeeze, expand, reduce, index])
    return tf.map_fn(lambda row: body(rng, row, y), x)


@op
def called(rng, x, y):
    body = rng.choice(OPS)
    return tf.function(lambda x, y: body(rng, x, y), autograph=False)(x, y)
