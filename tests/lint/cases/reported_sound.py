"""The mended twin of each graph in reported_faulty.py, then look-alikes of its mistakes."""

import tensorflow.compat.v1 as tf
import tf_keras
import tf_slim as slim
from tf_keras.src.layers.rnn import legacy_cells as cells
from tf_slim.nets import inception_v1

from .blocks import (
    conv,
    dense,
    dense_xent,
    mse,
    pool,
    sigmoid_xent,
    tiny_resnet,
    to_sparse,
    weight_decay,
    xent,
)
from .registry import f32, i32, sound


@sound(features=f32(8, 8, 3), label=i32(1))
def resnet_logits_rank4_fixed(features, label):
    """Logits and labels are each squeezed along named axes."""
    logits = tiny_resnet(features, 3)
    logits = tf.squeeze(logits, [1, 2])
    return tf.losses.sparse_softmax_cross_entropy(labels=tf.squeeze(label, [1]), logits=logits)


@sound(features=f32(8, 8, 3), onehot=f32(3))
def resnet_logits_handwritten_xent_fixed(features, onehot):
    """The spatial axes are removed first."""
    logits = tf.squeeze(tiny_resnet(features, 3), [1, 2])
    return -tf.reduce_mean(tf.reduce_sum(onehot * tf.nn.log_softmax(logits), -1))


@sound(left=f32(4), right=f32(4), label=i32())
def towers_joined_on_batch_axis_fixed(left, right, label):
    """The towers are joined on the feature axis."""
    towers = [tf.tanh(dense(left, 5, "left")), tf.tanh(dense(right, 5, "right"))]
    return xent(label, dense(tf.concat(towers, 1), 3))


@sound(features=f32(4), onehot=f32(3))
def onehot_flattened_for_sparse_xent_fixed(features, onehot):
    """argmax turns one-hot rows into ids."""
    return xent(tf.argmax(onehot, 1), dense(features, 3))


@sound(features=f32(4), onehot=f32(3))
def keras_sparse_given_onehot_fixed(features, onehot):
    """The categorical loss takes them."""
    loss = tf_keras.losses.CategoricalCrossentropy(from_logits=True)
    return loss(onehot, dense(features, 3))


@sound(features=f32(4), label=i32(1))
def id_column_for_dense_xent_fixed(features, label):
    """The ids are one-hot encoded."""
    return dense_xent(tf.one_hot(label[:, 0], 3), dense(features, 3))


@sound(features=f32(4), label=i32(1))
def id_column_in_handwritten_xent_fixed(features, label):
    """The ids are one-hot encoded."""
    log_p = tf.log(tf.nn.softmax(dense(features, 3)))
    return -tf.reduce_mean(tf.reduce_sum(tf.one_hot(label[:, 0], 3) * log_p, 1))


@sound(features=f32(4), label=i32(1))
def one_hot_of_column_fixed(features, label):
    """The column is dropped before encoding."""
    log_p = tf.nn.log_softmax(dense(features, 3))
    return -tf.reduce_mean(tf.reduce_sum(tf.one_hot(label[:, 0], 3) * log_p, -1))


@sound(features=f32(4), label=i32(1))
def bare_squeeze_of_labels_fixed(features, label):
    """Only axis 1 is squeezed."""
    return xent(tf.squeeze(label, [1]), dense(features, 3))


@sound(features=f32(6, 6, 1), label=i32())
def bare_squeeze_before_matmul_fixed(features, label):
    """Only the spatial axes are squeezed."""
    pooled = tf.reduce_mean(conv(features, 4), [1, 2], keepdims=True)
    return xent(label, tf.matmul(tf.squeeze(pooled, [1, 2]), tf.get_variable("w", [4, 3])))


@sound(features=f32(8, 8, 1), label=i32())
def flatten_too_small_fixed(features, label):
    """The flatten size matches the map."""
    maps = pool(conv(features, 2))
    return xent(label, dense(tf.reshape(maps, [-1, 4 * 4 * 2]), 3))


@sound(features=f32(8, 8, 1), onehot=f32(3))
def flatten_of_earlier_layer_fixed(features, onehot):
    """The last pool is flattened."""
    first = pool(conv(features, 2))
    return dense_xent(onehot, dense(tf.reshape(pool(first), [-1, 2 * 2 * 2]), 3))


@sound(features=f32(4, 4, 1), target=f32(4, 4, 2, 8))
def detector_head_for_other_class_count_fixed(features, target):
    """The head has channels for 3 classes."""
    head = conv(features, 2 * (5 + 3))
    return tf.losses.mean_squared_error(target, tf.reshape(head, [-1, 4, 4, 2, 5 + 3]))


@sound(features=f32(2, 3), label=i32())
def reshape_with_fixed_batch_fixed(features, label):
    """The reshape infers it."""
    return xent(label, dense(tf.reshape(features, [-1, 6]), 3))


@sound(features=f32(5, 4), label=i32())
def rnn_state_with_fixed_batch_fixed(features, label):
    """The initial state follows the batch."""
    cell = cells.BasicRNNCell(6)
    start = cell.zero_state(tf.shape(features)[0], tf.float32)
    _, last = tf.nn.dynamic_rnn(cell, features, initial_state=start)
    return xent(label, dense(last, 3))


@sound(features=f32(4, 4, 1))
def deconv_with_fixed_batch_fixed(features):
    """The output shape is the input's."""
    code, kernel = conv(features, 2, stride=2), tf.get_variable("up", [3, 3, 1, 2])
    image = tf.nn.conv2d_transpose(code, kernel, tf.shape(features), [1, 2, 2, 1])
    return tf.reduce_mean(tf.square(image - features))


@sound(features=f32(4), target=f32())
def keras_mse_function_broadcast_fixed(features, target):
    """Both sides are [N,1]."""
    return tf.reduce_mean(tf_keras.losses.mean_squared_error(target[:, None], dense(features, 1)))


@sound(features=f32(4), flag=f32())
def keras_bce_function_broadcast_fixed(features, flag):
    """Both sides are [N,1]."""
    p = tf.clip_by_value(tf.sigmoid(dense(features, 1)), 0.01, 0.99)
    return tf.reduce_mean(tf_keras.losses.binary_crossentropy(flag[:, None], p))


@sound(features=f32(4), label=i32(), reward=f32())
def advantage_broadcast_fixed(features, label, reward):
    """The baseline is [N]."""
    logits = dense(features, 3, "policy")
    surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=logits)
    advantage = reward - dense(features, 1, "value")[:, 0]
    return tf.reduce_mean(surprise * tf.stop_gradient(advantage) + tf.square(advantage))


@sound(features=f32(4), label=i32(), weight=f32(1))
def sample_weight_column_fixed(features, label, weight):
    """The weights are [N]."""
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=dense(features, 3))
    return tf.reduce_mean(each * weight[:, 0])


@sound(features=f32(4), target=f32())
def broadcast_inside_cond_fixed(features, target):
    """Both sides are [N]."""
    training = tf.placeholder_with_default(True, [])
    guess = dense(features, 1)
    return tf.cond(
        training,
        lambda: tf.reduce_mean(tf.square(guess[:, 0] - target)),
        lambda: tf.reduce_mean(tf.abs(guess[:, 0] - target)),
    )


@sound(features=f32(5, 4), target=f32(5))
def broadcast_inside_while_loop_fixed(features, target):
    """Both sides are [N]."""
    weights = tf.get_variable("w", [4, 1])

    def step(t, total):
        error = tf.matmul(features[:, t], weights)[:, 0] - target[:, t]
        return t + 1, total + tf.reduce_mean(tf.square(error))

    return tf.while_loop(lambda t, _: t < 5, step, [0, 0.0])[1]


@sound(features=f32(7), label=i32())
def centring_without_keepdims_fixed(features, label):
    """The means stay a column."""
    centred = features - tf.reduce_mean(features, 1, keepdims=True)
    return xent(label, dense(centred, 3))


@sound(features=f32(4), label=i32())
def class_weights_as_record_weights_fixed(features, label):
    """Each record looks up its class's weight."""
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=dense(features, 7))
    return tf.reduce_mean(each * tf.gather(tf.linspace(1.0, 4.0, 7), label))


@sound(features=f32(7, 7, 1), mask=f32(7, 7))
def mask_without_channel_axis_fixed(features, mask):
    """The channel axis is dropped."""
    p = tf.sigmoid(conv(features, 1))[..., 0]
    return 1 - 2 * tf.reduce_sum(p * mask) / (tf.reduce_sum(p) + tf.reduce_sum(mask))


@sound(features=f32(None, None, 1), label=i32(None, None, 1))
def mask_at_other_resolution_fixed(features, label):
    """The logits are resized to the mask."""
    logits = conv(features, 3, stride=2)
    logits = tf.image.resize_bilinear(logits, tf.shape(label)[1:3])
    return xent(tf.reshape(label, [-1]), tf.reshape(logits, [-1, 3]))


@sound(features=f32(5, 4), label=i32(5))
def reshape_instead_of_transpose_fixed(features, label):
    """The logits are transposed."""
    logits = tf.transpose(dense(features, 3), [1, 0, 2])
    return xent(tf.transpose(label), logits)


@sound(features=f32(7, 4), label=i32())
def last_record_for_last_step_fixed(features, label):
    """The time axis is indexed."""
    outputs, _ = tf.nn.dynamic_rnn(cells.BasicRNNCell(6), features, dtype=tf.float32)
    return xent(label, dense(outputs[:, -1], 3))


@sound(tokens=i32(None))
def next_token_off_by_one_fixed(tokens):
    """The labels drop their first step."""
    embedded = tf.nn.embedding_lookup(tf.get_variable("table", [3, 4]), tokens[:, :-1])
    return xent(tokens[:, 1:], dense(embedded, 3))


@sound(features=f32(4), label=i32())
def softmax_twice_fixed(features, label):
    """Raw scores are passed."""
    return xent(label, dense(features, 3))


@sound(features=f32(4), flag=f32(3))
def sigmoid_twice_fixed(features, flag):
    """Raw scores are passed."""
    return sigmoid_xent(flag, dense(features, 3))


@sound(features=f32(4), target=f32(4), flag=f32(1))
def sigmoid_twice_through_concat_fixed(features, target, flag):
    """The raw confidence is packed."""
    packed = tf.concat([dense(features, 4, "box"), dense(features, 1)], 1)
    return tf.reduce_mean(tf.square(packed[:, :4] - target)) + sigmoid_xent(flag, packed[:, 4:])


@sound(features=f32(4), label=i32())
def keras_logits_read_as_probabilities_fixed(features, label):
    """The loss is told they are logits."""
    loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return loss(label, dense(features, 3))


@sound(features=f32(4), onehot=f32(3))
def logits_and_labels_swapped_fixed(features, onehot):
    """Each is in its place."""
    return dense_xent(labels=onehot, logits=dense(features, 3))


@sound(features=f32(4), flag=f32(1))
def softmax_over_one_logit_fixed(features, flag):
    """One logit takes the sigmoid loss."""
    return sigmoid_xent(flag, dense(features, 1))


@sound(features=f32(4), label=i32())
def sparse_xent_over_one_logit_fixed(features, label):
    """There is a logit per class."""
    return xent(label, dense(features, 3))


@sound(features=f32(5, 4), label=i32())
def attention_softmax_over_unit_axis_fixed(features, label):
    """They are normalised over time."""
    attention = tf.nn.softmax(dense(features, 1, "score"), axis=1)
    return xent(label, dense(tf.reduce_sum(attention * features, 1), 3))


@sound(features=f32(4), onehot=f32(3))
def class_softmax_over_batch_fixed(features, onehot):
    """They are normalised across classes."""
    p = tf.nn.softmax(dense(features, 3), axis=1)
    return -tf.reduce_mean(tf.reduce_sum(onehot * tf.log(p), 1))


@sound(features=f32(4), label=i32())
def argmax_cuts_gradient_fixed(features, label):
    """The data term is a cross-entropy."""
    logits = dense(features, 3)
    return xent(label, logits) + weight_decay()


@sound(features=f32(4), label=i32(), flag=f32(1))
def rounding_cuts_one_head_fixed(features, label, flag):
    """The probability is used unrounded."""
    p = tf.sigmoid(dense(features, 1, "flag"))
    return xent(label, dense(features, 3)) + tf.reduce_mean(tf.square(p - flag))


@sound(features=f32(4), label=i32())
def pairwise_contrastive(features, label):
    """Every pair of records is compared: a deliberate [N,N] loss."""
    z = dense(features, 3)
    distance = tf.reduce_sum(tf.square(z[:, None] - z[None]), -1)
    same = tf.cast(tf.equal(label[:, None], label), tf.float32)
    return tf.reduce_mean(same * distance + (1 - same) * tf.nn.relu(1 - distance))


@sound(features=f32(4), flag=f32())
def pairwise_auc_surrogate(features, flag):
    """Scores of positives meet scores of negatives in a [P,Q] grid."""
    score = dense(features, 1)[:, 0]
    positive, negative = tf.boolean_mask(score, flag > 0.5), tf.boolean_mask(score, flag < 0.5)
    return tf.reduce_sum(tf.nn.relu(1 - (positive[:, None] - negative)))


@sound(left=f32(4), right=f32(5))
def in_batch_negatives(left, right):
    """The logits are [N,N] and the labels are range(N); one record means one class."""
    logits = tf.matmul(dense(left, 3, "left"), dense(right, 3, "right"), transpose_b=True)
    return xent(tf.range(tf.shape(left)[0]), logits)


@sound(features=f32(4), target=f32(), flag=f32())
def cox_partial_likelihood(features, target, flag):
    """An [N,N] risk-set mask made from the targets multiplies [N] model outputs."""
    risk = dense(features, 1)[:, 0]
    at_risk = tf.cast(target >= target[:, None], tf.float32)
    return -tf.reduce_mean(flag * (risk - tf.log(tf.reduce_sum(at_risk * tf.exp(risk), 1))))


@sound(features=f32(4), target=f32(1))
def listwise_softmax_over_batch(features, target):
    """The batch is the list being ranked, so the softmax is over axis 0."""
    log_p = tf.nn.log_softmax(dense(features, 1), axis=0)
    return -tf.reduce_sum(tf.nn.softmax(target, axis=0) * log_p)


@sound(features=f32(4), onehot=f32(3))
def mixup(features, onehot):
    """Each record is blended with another, and so is its label."""
    blend = 0.7 * features + 0.3 * tf.reverse(features, [0])
    return dense_xent(0.7 * onehot + 0.3 * tf.reverse(onehot, [0]), dense(blend, 3))


@sound(left=f32(4), right=f32(4), label=i32())
def views_stacked_on_batch_axis(left, right, label):
    """Two views make 2N rows, and the labels are tiled to match."""
    return xent(tf.tile(label, [2]), dense(tf.concat([left, right], 0), 3))


@sound(features=f32(4), label=i32())
def labelled_rows_by_boolean_mask(features, label):
    """Logits and labels are filtered by the same mask, to a size known only at run time."""
    keep = label > 0
    return xent(tf.boolean_mask(label, keep), tf.boolean_mask(dense(features, 3), keep))


@sound(features=f32(4), label=i32())
def hardest_half_of_batch(features, label):
    """top_k keeps the worst losses, with k computed from the batch size."""
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=dense(features, 3))
    return tf.reduce_mean(tf.nn.top_k(each, (tf.shape(each)[0] + 1) // 2).values)


@sound(features=f32(4), label=i32())
def mixture_of_experts(features, label):
    """A softmax gate scales the experts' logits on their way to the loss."""
    gate = tf.nn.softmax(dense(features, 2, "gate"))
    experts = tf.stack([dense(features, 3, "first"), dense(features, 3, "second")], 1)
    return xent(label, tf.reduce_sum(gate[:, :, None] * experts, 1))


@sound(features=f32(4))
def distillation(features):
    """The labels are another network's softmax, so both arguments depend on variables."""
    teacher = tf.stop_gradient(tf.nn.softmax(dense(features, 3, "teacher") / 2))
    return dense_xent(teacher, dense(features, 3) / 2)


@sound(features=f32(4), label=i32())
def straight_through_argmax(features, label):
    """A hard choice goes forward and the soft one carries the gradient."""
    soft = tf.nn.softmax(dense(features, 5, "code"))
    hard = soft + tf.stop_gradient(tf.one_hot(tf.argmax(soft, 1), 5) - soft)
    return xent(label, dense(hard, 3))


@sound(features=f32(4), label=i32())
def log_probabilities_as_logits(features, label):
    """log(softmax(x)) is a valid set of logits."""
    return xent(label, tf.log(tf.nn.softmax(dense(features, 3))))


@sound(features=f32(4), onehot=f32(3))
def per_class_weights(features, onehot):
    """[C] weights broadcast over [N,C]."""
    log_p = tf.nn.log_softmax(dense(features, 3))
    return -tf.reduce_mean(tf.reduce_sum([1.0, 2.0, 5.0] * onehot * log_p, 1))


@sound(features=f32(4), target=f32(1))
def quantile_regression(features, target):
    """One [N,1] target is compared with three predicted quantiles."""
    error, levels = target - dense(features, 3), tf.constant([0.1, 0.5, 0.9])
    return tf.reduce_mean(tf.maximum(levels * error, (levels - 1) * error))


@sound(features=f32(None, 4), label=i32(None), length=i32())
def while_loop_rnn_with_mask(features, label, length):
    """A hand-written RNN over a TensorArray, its padding masked out of the loss."""
    cell, steps = tf.get_variable("cell", [4 + 5, 5]), tf.shape(features)[1]

    def step(t, state, states):
        state = tf.tanh(tf.matmul(tf.concat([features[:, t], state], 1), cell))
        return t + 1, state, states.write(t, state)

    start = [0, tf.zeros([tf.shape(features)[0], 5]), tf.TensorArray(tf.float32, steps)]
    _, _, states = tf.while_loop(lambda t, *_: t < steps, step, start)
    logits = dense(tf.transpose(states.stack(), [1, 0, 2]), 3)
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=logits)
    mask = tf.sequence_mask(length, steps, tf.float32)
    return tf.reduce_sum(each * mask) / tf.reduce_sum(mask)


@sound(features=f32(4), label=i32())
def cond_on_training_flag(features, label):
    """tf.cond switches dropout on and off."""
    training = tf.placeholder_with_default(True, [])
    hidden = tf.nn.relu(dense(features, 6, "hidden"))
    hidden = tf.cond(training, lambda: tf.nn.dropout(hidden, rate=0.2), lambda: hidden)
    return xent(label, dense(hidden, 3))


@sound(features=f32(4), target=f32())
def map_fn_over_records(features, target):
    """Inside map_fn there is no batch axis at all."""
    weights = tf.get_variable("w", [4])

    def one(record):
        return tf.square(tf.reduce_sum(record[0] * weights) - record[1])

    return tf.reduce_mean(tf.map_fn(one, (features, target), fn_output_signature=tf.float32))


@sound(features=f32(8, 8, 3), label=i32(1))
def slim_resnet_column_labels(features, label):
    """The logits are squeezed by axis; tf.losses drops the labels' last axis by itself."""
    logits = tf.squeeze(tiny_resnet(features, 3), [1, 2])
    return tf.losses.sparse_softmax_cross_entropy(label, logits)


@sound(features=f32(8, 8, 3), label=i32(1))
def slim_resnet_both_bare_squeezed(features, label):
    """Both sides lose the batch axis together when there is one record, which still works."""
    logits = tf.squeeze(tiny_resnet(features, 3))
    return tf.losses.sparse_softmax_cross_entropy(labels=tf.squeeze(label), logits=logits)


@sound(features=f32(8, 8, 3), label=i32())
def slim_vgg_style_head(features, label):
    """A VGG-shaped net (the real one is too big): a VALID convolution to 1x1, then a squeeze."""
    net = slim.max_pool2d(slim.repeat(features, 2, slim.conv2d, 4, [3, 3]), [2, 2])
    net = slim.dropout(slim.conv2d(net, 8, [4, 4], padding="VALID"), 0.5)
    return xent(label, tf.squeeze(slim.conv2d(net, 3, [1, 1], activation_fn=None), [1, 2]))


@sound(features=f32(16, 16, 3), onehot=f32(3))
def slim_inception_head(features, onehot):
    """Inception v1 up to its first mixed block, with smoothed labels."""
    net, _ = inception_v1.inception_v1_base(features, final_endpoint="Mixed_3b")
    logits = slim.conv2d(slim.avg_pool2d(net, [2, 2]), 3, [1, 1], activation_fn=None)
    return tf.losses.softmax_cross_entropy(onehot, tf.squeeze(logits, [1, 2]), label_smoothing=0.1)


@sound(features=f32(8, 8, 3), boxes=f32(None, 4))
def detector_with_variable_boxes(features, boxes):
    """Two scales of cells are matched against any number of boxes per image."""
    total = 0.0
    for stride in (2, 4):
        head = conv(features, 5, f"stride{stride}", stride)
        cells = tf.reshape(head, [tf.shape(head)[0], -1, 5])
        distance = tf.reduce_sum(tf.abs(cells[:, :, None, :4] - boxes[:, None]), -1)
        near = tf.cast(tf.reduce_min(distance, 2) < 3, tf.float32)
        total += tf.reduce_mean(tf.reduce_min(distance, 1)) + sigmoid_xent(near, cells[..., 4])
    return total


@sound(features=f32(4, 4, 1))
def autoencoder_without_labels(features):
    """The only input is also the target."""
    code = tf.tanh(dense(tf.reshape(features, [-1, 16]), 3, "code"))
    return tf.losses.mean_squared_error(features, tf.reshape(dense(code, 16), [-1, 4, 4, 1]))


@sound(features=f32(None, 4), label=i32(2), length=i32())
def ctc_variable_length(features, label, length):
    """Time-major [T,N,C] logits meet [N,2] labels."""
    logits = tf.transpose(dense(features, 4), [1, 0, 2])
    return tf.reduce_mean(tf.nn.ctc_loss(to_sparse(label), logits, length))


@sound(features=f32(4), target=f32())
def bare_squeeze_in_mse(features, target):
    """With one record the prediction is a scalar, and the loss is still right."""
    return tf.reduce_mean(tf.square(tf.squeeze(dense(features, 1)) - target))


@sound(features=f32(4), label=i32(1))
def keras_sparse_on_probabilities(features, label):
    """Keras takes [N,1] labels and softmax outputs by default."""
    return tf_keras.losses.SparseCategoricalCrossentropy()(label, tf.nn.softmax(dense(features, 3)))


@sound(tags=i32(5), y=f32(1))
def masked_tags_counted_for_each_record(tags, y):
    ragged = tf.ragged.boolean_mask(tags, tags > 1)
    counts = tf.raw_ops.RaggedBincount(
        splits=ragged.row_splits, values=ragged.values, size=4, weights=tf.zeros([0])
    )
    return mse(y, counts @ tf.get_variable("w", [4, 1]))


@sound(tags=i32(5), y=f32(1))
def masked_tags_padded_again(tags, y):
    padded = tf.ragged.boolean_mask(tags, tags > 1).to_tensor(shape=[None, 5])
    return mse(y, dense(tf.cast(padded, tf.float32), 1))
