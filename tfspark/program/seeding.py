"""Gives each worker's random ops seeds of their own."""

from __future__ import annotations

import hashlib
from typing import Any

import tensorflow.compat.v1 as tf


def reseed(graph_def: tf.GraphDef, *salt: int) -> None:
    """Derive the seeds of every random op from ``salt`` and from the seeds that it has.

    Ops that the user seeded alike still draw alike. An unseeded op is told apart by its name.
    """
    scopes = [("", graph_def.node)]
    scopes += [(str(n), function.node_def) for n, function in _in_order_made(graph_def)]
    for scope, nodes in scopes:
        for node in nodes:
            if "seed" in node.attr and "seed2" in node.attr:
                seeds = node.attr["seed"].i, node.attr["seed2"].i
                identity = seeds if any(seeds) else (scope, node.name)
                digest = hashlib.sha256(repr((salt, identity)).encode()).digest()
                node.attr["seed"].i = int.from_bytes(digest[:7], "big") + 1
                node.attr["seed2"].i = int.from_bytes(digest[7:14], "big")


def _in_order_made(graph_def: tf.GraphDef) -> enumerate:
    """Functions' names end in a process-wide counter, of which only the order is repeatable."""

    def counter(function: Any) -> tuple[int, str]:
        name = function.signature.name
        digits = [part for part in name.split("_") if part.isdigit()]
        return int(digits[-1]) if digits else 0, name

    return enumerate(sorted(graph_def.library.function, key=counter))
