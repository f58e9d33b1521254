"""Chooses how many records share a run when scoring, from the bytes that one of them needs."""

import tensorflow.compat.v1 as tf

from tfspark.compiler.model_spec import ModelSpec
from tfspark.graph.symbolic.feeds import given_feeds
from tfspark.graph.symbolic.interpreter import Interpreter
from tfspark.graph.symbolic.live import read_live
from tfspark.graph.symbolic.values import OpResult, Value, element_count

# The widest tensor of a run should stay near the processor's caches. With fewer rows than
# ``_GOOD_ROWS`` the kernels are slower, so only a lack of memory goes below that.
_GOOD_BYTES, _MOST_BYTES = 4 << 20, 256 << 20
_GOOD_ROWS, _MOST_ROWS = 32, 8192
_STRING_BYTES = 64


def choose_rows(model: ModelSpec, usual: int) -> int:
    """``usual`` stays if a row's size is not known, or if the graph may have it built in."""
    graph = read_live(tf.nest.flatten(model.outputs))
    feeds, interpreter = (
        given_feeds(graph, model.placeholders, model.eval_feeds),
        Interpreter(graph),
    )
    if usual == 1 or feeds.fixed_rows or any(map(feeds.open_axes, feeds.inputs)):
        return usual
    by_record: set[OpResult] = set()
    for op in interpreter.run(usual, feeds.at(usual)).ops:
        if op.node in feeds.inputs or any(value.op in by_record for value in op.inputs):
            by_record.add(op)
    sizes = [_bytes(value) for op in by_record for value in op.outputs]
    if None in sizes:
        return usual
    widest = max(1, max(filter(None, sizes), default=0) // usual)
    least = max(2, min(_GOOD_ROWS, _MOST_BYTES // widest))
    rows = 1 << min(max(least, _GOOD_BYTES // widest), _MOST_ROWS).bit_length() - 1
    return usual if interpreter.run(rows + 1, feeds.at(rows + 1)).certain else rows


def _bytes(value: Value) -> int | None:
    """A vector of unknown length, as of distinct ids, counts as no wider than the rest."""
    if value.spec.dtype in (None, "resource", "variant"):
        return 0
    if (count := element_count(value.shape)) is None:
        return None if len(value.dims) > 1 else 0
    dtype = tf.as_dtype(value.spec.dtype)
    return count * (_STRING_BYTES if dtype == tf.string else dtype.size)
