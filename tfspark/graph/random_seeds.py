"""Seeds the random ops of a launch.

All workers get the same seeds, unless the graph has its rows built in. No worker can then draw its
rows of a whole batch's numbers, so each has its own ops' seeds and generators' states.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfspark.graph.graph_defs import ResourceUses
from tfspark.graph.op_types import is_draw

#: The attribute of a random op that must draw the same numbers on all workers even then.
SHARED = "_tfspark_shared"


def reseed(graph_def: tf.GraphDef, seed: int, step: int, rank: int = 0) -> None:
    """Derive every random op's seeds from these numbers and its present seeds.

    Ops that the user gave equal seeds keep equal seeds. An unseeded op is seeded by its name.
    """
    scopes = [("", graph_def.node)]
    scopes += [(str(n), function.node_def) for n, function in numbered_functions(graph_def)]
    for scope, nodes in scopes:
        for node in nodes:
            if "seed" in node.attr and "seed2" in node.attr:
                seeds = node.attr["seed"].i, node.attr["seed2"].i
                identity = seeds if any(seeds) else (scope, node.name)
                salt = seed, 0 if SHARED in node.attr else rank, step
                digest = hashlib.sha256(repr((salt, identity)).encode()).digest()
                node.attr["seed"].i = int.from_bytes(digest[:7], "big") + 1
                node.attr["seed2"].i = int.from_bytes(digest[7:14], "big")


def generator_states(graph: tf.Graph, written: Iterable[str]) -> set[str]:
    """Select the ``written`` variables that hold a ``tf.random.Generator``'s state."""
    ops = map(graph.get_operation_by_name, written)
    if not (names := [op.name for op in ops if op.get_attr("dtype") == tf.int64]):
        return set()
    uses = ResourceUses(graph.as_graph_def())
    return {name for name in names if any(is_draw(path[-1].op) for path in uses.of(name))}


def state_for(rank: int, state: np.ndarray) -> np.ndarray:
    """Derive a worker's generator state. Worker 0's is unchanged, and is returned to the model.

    The first number is the seed of a Keras ``SeedGenerator``, and the counter of a
    ``tf.random.Generator``, whose streams must start far enough apart never to meet.
    """
    state = state.copy()
    state[0] ^= rank << (48 if state.itemsize == 8 else 12)
    return state


def numbered_functions(graph_def: tf.GraphDef) -> enumerate:
    """Number the functions by creation: the counter in their names differs between processes."""

    def counter(function: Any) -> tuple[int, str]:
        name = function.signature.name
        digits = [part for part in name.split("_") if part.isdigit()]
        return int(digits[-1]) if digits else 0, name

    return enumerate(sorted(graph_def.library.function, key=counter))
