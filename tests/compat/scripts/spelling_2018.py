import tfspark.compat  # noqa: F401

import tensorflow.compat.v1 as tf
import tf_slim as slim
from bigdl.dataset import mnist
from bigdl.dataset.transformer import *
from bigdl.optim.optimizer import *
from zoo import init_nncontext
from zoo.pipeline.api.net import TFDataset, TFNet, TFOptimizer, TFPredictor
from zoo.util.tf import export_tf

sc = init_nncontext()


def records(part):
    images, labels = mnist.read_data_sets("mnist", part)
    pairs = sc.parallelize(images).zip(sc.parallelize(labels))
    return pairs.map(
        lambda r: [normalizer(r[0], mnist.TRAIN_MEAN, mnist.TRAIN_STD), np.array(r[1])]
    )


def network(images, is_training):
    with tf.variable_scope("net", reuse=tf.AUTO_REUSE):
        maps = tf.layers.conv2d(images, 8, 5, 2, activation=tf.nn.relu, name="conv")
        flat = tf.reshape(maps, [-1, maps.shape[1].value * maps.shape[2].value * 8])
        flat = slim.dropout(flat, 0.9, is_training=is_training)
        return slim.fully_connected(flat, 10, None, scope="logits")


declared = {"shapes": [[28, 28, 1], [1]], "types": [tf.float32, tf.int32]}
dataset = TFDataset.from_rdd(records("train"), batch_size=40, val_rdd=records("test"), **declared)
images, labels = dataset.tensors
logits, labels = network(images, True), tf.squeeze(labels)
loss = tf.reduce_mean(tf.losses.sparse_softmax_cross_entropy(logits=logits, labels=labels))
method = SGD(0.3, momentum=0.5, leaningrate_schedule=Poly(0.5, 200), bigdl_type="float")
optimizer = TFOptimizer(
    loss, method, val_outputs=[logits], val_labels=[labels], val_method=Top1Accuracy()
)
summary = ValidationSummary("logs", "lenet")
optimizer.set_val_summary(summary)
optimizer.optimize(end_trigger=MaxEpoch(3))
tf.train.Saver().save(optimizer.sess, "saved/model")
print("validated", summary.read_scalar("Top1Accuracy")[-1][1])

held = TFDataset.from_rdd(records("test"), batch_pre_thread=16, **declared)
images, labels = held.tensors
predicted = tf.argmax(network(images, False), 1, output_type=tf.int32)
right = tf.cast(tf.equal(predicted, labels[:, 0]), tf.int32)
print("predicted", TFPredictor(optimizer.sess, [right]).predict().mean())

export_tf(optimizer.sess, "exported", [images], [predicted])
found = TFNet.from_export_folder("exported").predict(records("test")).collect()
print("exported", np.mean(np.array(found) == mnist.read_data_sets("mnist", "test")[1]))
