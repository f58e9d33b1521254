"""Wrong loss graphs, most of them modelled on public bug reports."""

import tensorflow.compat.v1 as tf
import tf_keras
from tf_keras.src.layers.rnn import legacy_cells as cells

from .blocks import (
    conv,
    dense,
    dense_xent,
    pool,
    sigmoid_xent,
    tiny_resnet,
    weight_decay,
    xent,
)
from .registry import crashes, f32, i32, silent


@crashes("logits-labels-rank", features=f32(8, 8, 3), label=i32(1))
def resnet_logits_rank4(features, label):
    """The classic: [N,1,1,C] logits, and a bare squeeze hides the labels' rank."""
    logits = tiny_resnet(features, 3)
    return tf.losses.sparse_softmax_cross_entropy(labels=tf.squeeze(label), logits=logits)


@silent("cross-record-broadcast", features=f32(8, 8, 3), onehot=f32(3))
def resnet_logits_handwritten_xent(features, onehot):
    """[N,1,1,C] log-probabilities times [N,C] labels scores every record against every label."""
    logits = tiny_resnet(features, 3)
    return -tf.reduce_mean(tf.reduce_sum(onehot * tf.nn.log_softmax(logits), -1))


@crashes("logits-labels-rows", left=f32(4), right=f32(4), label=i32())
def towers_joined_on_batch_axis(left, right, label):
    """Two towers are concatenated on axis 0, giving 2N rows for N labels."""
    towers = [tf.tanh(dense(left, 5, "left")), tf.tanh(dense(right, 5, "right"))]
    return xent(label, dense(tf.concat(towers, 0), 3))


@crashes("label-encoding", features=f32(4), onehot=f32(3))
def onehot_flattened_for_sparse_xent(features, onehot):
    """One-hot rows are flattened to N*C "class ids"."""
    return xent(tf.cast(tf.reshape(onehot, [-1]), tf.int32), dense(features, 3))


@crashes("label-encoding", features=f32(4), onehot=f32(3))
def keras_sparse_given_onehot(features, onehot):
    """Keras's sparse loss is given one-hot labels."""
    loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return loss(onehot, dense(features, 3))


@silent("label-encoding", features=f32(4), label=i32(1))
def id_column_for_dense_xent(features, label):
    """An [N,1] column of class ids is broadcast across the classes as if it were a distribution."""
    return dense_xent(tf.cast(label, tf.float32), dense(features, 3))


@silent("label-encoding", features=f32(4), label=i32(1))
def id_column_in_handwritten_xent(features, label):
    """Class ids, not one-hot rows, multiply the log-probabilities."""
    log_p = tf.log(tf.nn.softmax(dense(features, 3)))
    return -tf.reduce_mean(tf.reduce_sum(tf.cast(label, tf.float32) * log_p, 1))


@silent("cross-record-broadcast", features=f32(4), label=i32(1))
def one_hot_of_column(features, label):
    """one_hot of [N,1] is [N,1,C], which broadcasts with [N,C] to [N,N,C]."""
    log_p = tf.nn.log_softmax(dense(features, 3))
    return -tf.reduce_mean(tf.reduce_sum(tf.one_hot(label, 3) * log_p, -1))


@crashes("bare-squeeze", features=f32(4), label=i32(1))
def bare_squeeze_of_labels(features, label):
    """With one record the labels become a scalar."""
    return xent(tf.squeeze(label), dense(features, 3))


@crashes("bare-squeeze", features=f32(6, 6, 1), label=i32())
def bare_squeeze_before_matmul(features, label):
    """With one record the pooled features become a vector, which matmul refuses."""
    pooled = tf.reduce_mean(conv(features, 4), [1, 2], keepdims=True)
    return xent(label, tf.matmul(tf.squeeze(pooled), tf.get_variable("w", [4, 3])))


@crashes("flatten-size", features=f32(8, 8, 1), label=i32())
def flatten_too_small(features, label):
    """The flatten size is a quarter of the map, so the batch grows to 4N."""
    maps = pool(conv(features, 2))
    return xent(label, dense(tf.reshape(maps, [-1, 2 * 2 * 2]), 3))


@crashes("flatten-size", features=f32(8, 8, 1), onehot=f32(3))
def flatten_of_earlier_layer(features, onehot):
    """The layer before the last pool is flattened: 4N rows, which a lone label broadcasts over."""
    first = pool(conv(features, 2))
    return dense_xent(onehot, dense(tf.reshape(first, [-1, 2 * 2 * 2]), 3))


@crashes("flatten-size", features=f32(4, 4, 1), target=f32(4, 4, 2, 8))
def detector_head_for_other_class_count(features, target):
    """The head has channels for 6 classes and is reshaped for 3."""
    head = conv(features, 2 * (5 + 6))
    return tf.losses.mean_squared_error(target, tf.reshape(head, [-1, 4, 4, 2, 5 + 3]))


@crashes("fixed-batch-size", features=f32(2, 3), label=i32())
def reshape_with_fixed_batch(features, label):
    """The reshape names the batch size."""
    return xent(label, dense(tf.reshape(features, [7, 6]), 3))


@crashes("fixed-batch-size", features=f32(5, 4), label=i32())
def rnn_state_with_fixed_batch(features, label):
    """The initial state has a fixed number of rows."""
    cell = cells.BasicRNNCell(6)
    start = cell.zero_state(7, tf.float32)
    _, last = tf.nn.dynamic_rnn(cell, features, initial_state=start)
    return xent(label, dense(last, 3))


@crashes("fixed-batch-size", features=f32(4, 4, 1))
def deconv_with_fixed_batch(features):
    """The transposed convolution's output shape names the batch size."""
    code, kernel = conv(features, 2, stride=2), tf.get_variable("up", [3, 3, 1, 2])
    image = tf.nn.conv2d_transpose(code, kernel, [7, 4, 4, 1], [1, 2, 2, 1])
    return tf.reduce_mean(tf.square(image - features))


@silent("cross-record-broadcast", features=f32(4), target=f32())
def keras_mse_function_broadcast(features, target):
    """The Keras function, unlike the class, does not line [N] up with [N,1]."""
    return tf.reduce_mean(tf_keras.losses.mean_squared_error(target, dense(features, 1)))


@silent("cross-record-broadcast", features=f32(4), flag=f32())
def keras_bce_function_broadcast(features, flag):
    """[N] labels meet [N,1] probabilities in the Keras function."""
    p = tf.clip_by_value(tf.sigmoid(dense(features, 1)), 0.01, 0.99)
    return tf.reduce_mean(tf_keras.losses.binary_crossentropy(flag, p))


@silent("cross-record-broadcast", features=f32(4), label=i32(), reward=f32())
def advantage_broadcast(features, label, reward):
    """[N] rewards minus an [N,1] baseline give [N,N] advantages."""
    logits = dense(features, 3, "policy")
    surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=logits)
    advantage = reward - dense(features, 1, "value")
    return tf.reduce_mean(surprise * tf.stop_gradient(advantage) + tf.square(advantage))


@silent("cross-record-broadcast", features=f32(4), label=i32(), weight=f32(1))
def sample_weight_column(features, label, weight):
    """[N] losses times [N,1] weights: every record gets the mean weight."""
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=dense(features, 3))
    return tf.reduce_mean(each * weight)


@silent("cross-record-broadcast", features=f32(4), target=f32())
def broadcast_inside_cond(features, target):
    """The [N,1] minus [N] mistake sits in the branch of a tf.cond that training takes."""
    training = tf.placeholder_with_default(True, [])
    guess = dense(features, 1)
    return tf.cond(
        training,
        lambda: tf.reduce_mean(tf.square(guess - target)),
        lambda: tf.reduce_mean(tf.abs(guess[:, 0] - target)),
    )


@silent("cross-record-broadcast", features=f32(5, 4), target=f32(5))
def broadcast_inside_while_loop(features, target):
    """Each step of a tf.while_loop subtracts [N] targets from [N,1] predictions."""
    weights = tf.get_variable("w", [4, 1])

    def step(t, total):
        error = tf.matmul(features[:, t], weights) - target[:, t]
        return t + 1, total + tf.reduce_mean(tf.square(error))

    return tf.while_loop(lambda t, _: t < 5, step, [0, 0.0])[1]


@crashes("batch-axis-misaligned", features=f32(7), label=i32())
def centring_without_keepdims(features, label):
    """[N,7] minus [N] row means lines the batch up with the features."""
    centred = features - tf.reduce_mean(features, 1)
    return xent(label, dense(centred, 3))


@crashes("batch-axis-misaligned", features=f32(4), label=i32())
def class_weights_as_record_weights(features, label):
    """[C] class weights multiply [N] losses."""
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=dense(features, 7))
    return tf.reduce_mean(each * tf.linspace(1.0, 4.0, 7))


@crashes("batch-axis-misaligned", features=f32(7, 7, 1), mask=f32(7, 7))
def mask_without_channel_axis(features, mask):
    """[N,H,W,1] probabilities times an [N,H,W] mask line the batch up with the height."""
    p = tf.sigmoid(conv(features, 1))
    return 1 - 2 * tf.reduce_sum(p * mask) / (tf.reduce_sum(p) + tf.reduce_sum(mask))


@crashes("length-mismatch", features=f32(None, None, 1), label=i32(None, None, 1))
def mask_at_other_resolution(features, label):
    """Half-resolution logits and a full-resolution mask are both flattened."""
    logits = conv(features, 3, stride=2)
    return xent(tf.reshape(label, [-1]), tf.reshape(logits, [-1, 3]))


@silent("batch-scrambled", features=f32(5, 4), label=i32(5))
def reshape_instead_of_transpose(features, label):
    """reshape, not transpose, makes the logits time-major."""
    logits = tf.reshape(dense(features, 3), [5, -1, 3])
    return xent(tf.transpose(label), logits)


@crashes("batch-reduced-early", features=f32(7, 4), label=i32())
def last_record_for_last_step(features, label):
    """outputs[-1] of a batch-major RNN is the last record, not the last step."""
    outputs, _ = tf.nn.dynamic_rnn(cells.BasicRNNCell(6), features, dtype=tf.float32)
    return xent(label, dense(outputs[-1], 3))


@crashes("length-mismatch", tokens=i32(None))
def next_token_off_by_one(tokens):
    """T-1 steps of logits meet T steps of labels."""
    embedded = tf.nn.embedding_lookup(tf.get_variable("table", [3, 4]), tokens[:, :-1])
    return xent(tokens, dense(embedded, 3))


@silent("squashed-logits", features=f32(4), label=i32())
def softmax_twice(features, label):
    """Probabilities are passed as logits."""
    return xent(label, tf.nn.softmax(dense(features, 3)))


@silent("squashed-logits", features=f32(4), flag=f32(3))
def sigmoid_twice(features, flag):
    """Sigmoid outputs are passed as logits, so no prediction can fall below 0.5."""
    return sigmoid_xent(flag, tf.sigmoid(dense(features, 3)))


@silent("squashed-logits", features=f32(4), target=f32(4), flag=f32(1))
def sigmoid_twice_through_concat(features, target, flag):
    """The confidence is squashed, packed with the box, sliced out and used as a logit."""
    packed = tf.concat([dense(features, 4, "box"), tf.sigmoid(dense(features, 1))], 1)
    return tf.reduce_mean(tf.square(packed[:, :4] - target)) + sigmoid_xent(flag, packed[:, 4:])


@silent("logits-as-probabilities", features=f32(4), label=i32())
def keras_logits_read_as_probabilities(features, label):
    """Raw scores go to a Keras loss that clips them as probabilities."""
    loss = tf_keras.losses.SparseCategoricalCrossentropy()
    return loss(label, dense(features, 3))


@silent("swapped-arguments", features=f32(4), onehot=f32(3))
def logits_and_labels_swapped(features, onehot):
    """The model's output is passed as labels and the labels as logits."""
    return dense_xent(labels=dense(features, 3), logits=onehot)


@silent("single-class", features=f32(4), flag=f32(1))
def softmax_over_one_logit(features, flag):
    """A softmax over one class is always 1, so the loss is always 0."""
    return dense_xent(flag, dense(features, 1))


@crashes("single-class", features=f32(4), label=i32())
def sparse_xent_over_one_logit(features, label):
    """With one logit every label but 0 is out of range."""
    return xent(label, dense(features, 1))


@silent("single-class", features=f32(5, 4), label=i32())
def attention_softmax_over_unit_axis(features, label):
    """[N,T,1] scores are normalised over the last axis, so every weight is 1."""
    attention = tf.nn.softmax(dense(features, 1, "score"))
    return xent(label, dense(tf.reduce_sum(attention * features, 1), 3))


@silent("over-batch-axis", features=f32(4), onehot=f32(3))
def class_softmax_over_batch(features, onehot):
    """Class scores are normalised across records."""
    p = tf.nn.softmax(dense(features, 3), axis=0)
    return -tf.reduce_mean(tf.reduce_sum(onehot * tf.log(p), 1))


@silent("no-gradient", features=f32(4), label=i32())
def argmax_cuts_gradient(features, label):
    """The data term goes through argmax; only weight decay has a gradient."""
    logits = dense(features, 3)
    miss = tf.cast(tf.argmax(logits, 1), tf.float32) - tf.cast(label, tf.float32)
    return tf.reduce_mean(tf.square(miss)) + weight_decay()


@silent("no-gradient", features=f32(4), label=i32(), flag=f32(1))
def rounding_cuts_one_head(features, label, flag):
    """One of two heads is rounded before its loss and never trains."""
    p = tf.round(tf.sigmoid(dense(features, 1, "flag")))
    return xent(label, dense(features, 3)) + tf.reduce_mean(tf.square(p - flag))
