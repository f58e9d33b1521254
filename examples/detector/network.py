"""A small one-stage detector with three output scales, its loss, and the reading of its output."""

from __future__ import annotations

import numpy as np
import tensorflow.compat.v1 as tf
from scenes import overlap

STRIDES = (8, 16, 32)  # each scale finds the objects of about its own stride
CLASSES = 10
PRIOR = np.float32([-3, 0.5, 0.5, 0, 0, *[0] * CLASSES])  # most cells are empty


def predict(images: tf.Tensor) -> list[tf.Tensor]:
    """For each stride, ``[N, cells, cells, 15]``: objectness, x, y, width, height, classes."""

    def conv(name: str, maps: tf.Tensor, size: int, channels: int, stride: int) -> tf.Tensor:
        shape, he = [size, size, maps.shape[-1], channels], tf.variance_scaling_initializer(2.0)
        kernel = tf.get_variable(f"{name}/kernel", shape, initializer=he)
        bias = tf.get_variable(f"{name}/bias", [channels], initializer=tf.zeros_initializer())
        return tf.nn.bias_add(tf.nn.conv2d(maps, kernel, stride, "SAME"), bias)

    maps, prediction = images, []
    for level, channels in enumerate((16, 32, 64, 64, 64), 1):
        maps = tf.nn.relu(conv(f"down{level}", maps, 4, channels, 2))
        if 2**level in STRIDES:
            hidden = tf.nn.relu(conv(f"neck{level}", maps, 3, 64, 1))
            prediction.append(conv(f"head{level}", hidden, 1, 5 + CLASSES, 1) + PRIOR)
    return prediction


def detection_loss(prediction: list[tf.Tensor], target: tf.Tensor) -> tf.Tensor:
    """The mean over pictures. ``target`` is ``[boxes, 6]``: picture, class, x, y, width, height."""
    pictures, losses = tf.shape(prediction[0])[0], []
    for stride, grid in zip(STRIDES, prediction, strict=True):
        own = tf.boolean_mask(target, tf.abs(tf.log(target[:, 4] / stride)) < np.log(2) / 2)
        picture, label = tf.cast(own[:, 0], tf.int32), tf.cast(own[:, 1], tf.int32)
        centre = own[:, 2:4] / stride
        column, row = tf.unstack(tf.cast(centre, tf.int32), axis=1)
        cells = tf.stack([picture, row, column], axis=1)
        found = tf.gather_nd(grid, cells)

        wanted = tf.concat([centre - tf.floor(centre), tf.log(own[:, 4:] / stride)], axis=1)
        of_boxes = 3 * tf.reduce_sum(tf.square(found[:, 1:5] - wanted), axis=1)
        of_boxes += tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels=label, logits=found[:, 5:]
        )
        taken = tf.scatter_nd(cells, tf.ones_like(of_boxes), tf.shape(grid)[:3])
        of_cells = tf.nn.sigmoid_cross_entropy_with_logits(labels=taken, logits=grid[..., 0])
        losses.append(tf.unsorted_segment_sum(of_boxes, picture, pictures))
        losses.append(tf.reduce_sum(of_cells, axis=[1, 2]))
    return tf.reduce_mean(tf.add_n(losses))


def detections(grids: list[np.ndarray]) -> np.ndarray:
    """One picture's part of a prediction as rows of class, x, y, width, height."""
    candidates = []
    for stride, grid in zip(STRIDES, grids, strict=True):
        for row, column in np.argwhere(grid[..., 0] > 0):
            cell = grid[row, column]
            box = [column + cell[1], row + cell[2], *np.exp(cell[3:5])]
            candidates.append((cell[0], cell[5:].argmax(), *np.multiply(box, stride)))
    kept = np.empty((0, 5))
    for _, *candidate in sorted(candidates, reverse=True):
        if not (overlap(np.array(candidate[1:]), kept[:, 1:]) > 0.3).any():
            kept = np.vstack([kept, candidate])
    return kept
