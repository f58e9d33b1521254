"""Published networks, each with a correct loss, give no finding."""

import keras
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
import tf_slim as slim
from tf_slim.nets import alexnet, inception, resnet_v1, resnet_v2, vgg

from tfspark import ShapeError, check_shapes, lint

CLASSES = 5

SLIM_NETS = {
    "alexnet_v2": (alexnet.alexnet_v2, alexnet.alexnet_v2_arg_scope, 224),
    "inception_v1": (inception.inception_v1, inception.inception_v1_arg_scope, 224),
    "inception_v2": (inception.inception_v2, inception.inception_v2_arg_scope, 224),
    "inception_v3": (inception.inception_v3, inception.inception_v3_arg_scope, 299),
    "resnet_v1_50": (resnet_v1.resnet_v1_50, resnet_v1.resnet_arg_scope, 64),
    "resnet_v2_50": (resnet_v2.resnet_v2_50, resnet_v2.resnet_arg_scope, None),
    "vgg_16": (vgg.vgg_16, vgg.vgg_arg_scope, 224),
}


def images_and_labels(size):
    return (
        tf.placeholder(tf.float32, [None, size, size, 3], "features"),
        tf.placeholder(tf.int32, [None, 1], "label"),
    )


@pytest.mark.parametrize("name", SLIM_NETS)
def test_slim_net(graph, name):
    net, scope, size = SLIM_NETS[name]
    x, y = images_and_labels(size)
    with slim.arg_scope(scope()):
        logits, ends = net(x, num_classes=CLASSES, is_training=True)
    tf.losses.sparse_softmax_cross_entropy(y, tf.reshape(logits, [-1, CLASSES]))
    if "AuxLogits" in ends:
        tf.losses.sparse_softmax_cross_entropy(y, ends["AuxLogits"], weights=0.4)
    assert check_shapes(tf.losses.get_total_loss()) == []


@pytest.mark.parametrize(
    ("library", "name"),
    [
        (keras, "EfficientNetB0"),
        (keras, "MobileNetV3Small"),
        (keras, "VGG16"),
        (tf_keras, "MobileNet"),
        (tf_keras, "ResNet50"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_keras_application(graph, library, name):
    x, y = images_and_labels(64)
    model = getattr(library.applications, name)(
        weights=None, input_shape=(64, 64, 3), classes=CLASSES
    )
    loss = library.losses.SparseCategoricalCrossentropy()(y, model(x, training=True))
    assert check_shapes(loss) == []


def test_the_rank_mistake_on_a_slim_resnet(graph):
    x, y = images_and_labels(64)
    with slim.arg_scope(resnet_v1.resnet_arg_scope()):
        logits, _ = resnet_v1.resnet_v1_50(x, num_classes=CLASSES, is_training=True)
    wrong = tf.losses.sparse_softmax_cross_entropy(tf.squeeze(y), logits)

    def preflight(loss):
        lint.preflight(loss, inputs=[x, y], constants={}, batch_sizes=[16])

    with pytest.raises(ShapeError) as caught:
        preflight(wrong)
    headline, pointer, *rest = str(caught.value).splitlines()
    assert headline == "error[logits-labels-rank]: logits have rank 4 but labels have rank 1"
    assert "test_real_nets.py:" in pointer and "wrong = tf.losses.sparse_softmax" in pointer
    assert rest[0].startswith("  logits: [N, 1, 1, 5]  made at ")
    assert rest[1:] == [
        "  labels: [N]           from input 'label' [N, 1]",
        "  help: sparse cross-entropy wants logits [N, C] and labels [N];",
        "        use tf.squeeze(logits, axis=[1, 2]) and tf.squeeze(y, axis=1)",
    ]
    for mended in (
        tf.losses.sparse_softmax_cross_entropy(tf.squeeze(y, 1), tf.squeeze(logits, [1, 2])),
        tf.losses.sparse_softmax_cross_entropy(tf.squeeze(y), tf.squeeze(logits)),
    ):
        assert check_shapes(mended) == []
