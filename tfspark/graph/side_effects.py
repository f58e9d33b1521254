"""Finds the ops by which a graph from an untrusted file could act outside its session."""

from __future__ import annotations

import re
from itertools import chain

import tensorflow.compat.v1 as tf

from tfspark.graph import op_libraries, op_types

# The ops with state whose effects stay in the session.
_CONTAINED = re.compile(
    r"(Var|Resource|TensorArray|Stack|Stateful|Stateless|Lookup|InitializeTable|CudnnRNN)\w*|"
    r"\w*(HashTable|Mutex|Variable)\w*|Assert|Case|CheckNumerics(V2)?|DeepCopy|DeviceIndex|"
    r"DisableCopyOnRead|Empty|GuaranteeConst|If|NonDeterministicInts|Print|"
    r"SampleDistortedBoundingBox(V2)?|Timestamp|While"
)
_CONSOLE = (b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)")
# TensorFlow lists these as having no state.
_ACTING = re.compile(r"Abort|Debug\w+|\w*Dataset\w*|RemoteCall|\w*Py(Func|Call)\w*|Xla\w+")


def first_acting_op(graph_def: tf.GraphDef) -> tf.NodeDef | None:
    """An op that may write a file, run code or use the network, or that this process lacks."""
    functions = graph_def.library.function
    calls = {each.signature.name for each in functions}
    calls = {name for name in calls if op_libraries.definition(name) is None}
    every = chain(graph_def.node, *(each.node_def for each in functions))
    nodes = (node for node in every if node.op not in calls)
    return next((node for node in nodes if not _is_contained(node)), None)


def _is_contained(node: tf.NodeDef) -> bool:
    if (definition := op_libraries.definition(node.op)) is None or _ACTING.fullmatch(node.op):
        return False
    if node.op == "PrintV2":
        return "output_stream" not in node.attr or node.attr["output_stream"].s in _CONSOLE
    is_known = op_types.is_write(node.op) or op_types.is_random(node.op)
    is_known |= bool(_CONTAINED.fullmatch(node.op))
    # The user has chosen to import the library of a custom op.
    return not definition.is_stateful or is_known or op_libraries.is_custom(node)
