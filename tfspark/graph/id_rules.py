"""Finds the ops that decide which row of a variable a value gets, and describes their settings.

Such a *rule* is a hash, a binning, a crossing, or arithmetic with a constant on the way to an id.
Checkpoints store the descriptions, so they hold no op's name and nothing that only moves values.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import tensorflow.compat.v1 as tf

from tfspark.graph import op_types
from tfspark.graph.graph_defs import reachable_nodes
from tfspark.graph.id_flow import MOVES, SELECTS, ids_of, variables_reached

#: For some ops, what decides their results. Two ops with equal settings give a value the same id.
Settings = Mapping[tf.Operation, Any]
#: The name of the dataset's input that each placeholder takes.
Names = Mapping[tf.Operation, str]

_MAKERS = re.compile(
    r"Bucketize|Fingerprint|(Lower|Upper)Bound|(Sparse|Ragged)Cross.*|StringToHash.*"
)
_ATTRIBUTES = "boundaries", "hash_key", "key", "num_buckets", "separator"
_JOINS = re.compile(r"(Sparse|Ragged)Cross.*|StringJoin")
_ARITHMETIC = op_types.BROADCASTS - {"Maximum", "Minimum", "SelectV2"} | {
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"),
    *("Mod", "TruncateDiv", "TruncateMod"),
}
_CURVES = frozenset({"Ceil", "Floor", "Log", "Log1p", "Round"})
_CARRIERS = (
    op_types.ELEMENTWISE | _ARITHMETIC | {"AsString", "ConcatV2", "Pack", "SplitV", "Unpack"}
)
_REPEATS = op_types.REARRANGEMENTS | {"BroadcastTo", "Tile"}
_LOOKUP = "LookupTableFindV2"


def find_rules(
    roots: Sequence[tf.Tensor], inputs: Names, known: Settings
) -> dict[str, list[tuple[tf.Operation, Any]]]:
    """The rules on the way to ``roots``, with their settings, by the variables that they reach.

    ``known`` has settings that the caller knows better.
    """
    ops = _behind(roots, _operands)
    used = [ids for op in ops if (ids := ids_of(op)) is not None]
    rules = _rules(ops, used, inputs) | {op: each for op, each in known.items() if op in ops}
    found = defaultdict[str, list[tuple[tf.Operation, Any]]](list)
    for op, rows, others in variables_reached(ops, rules):
        for name in rows | others:
            # A further use of a shared table changes nothing, but a kernel has columns for each.
            if name in others or rules[op] not in (settings for _, settings in found[name]):
                found[name].append((op, rules[op]))
    return found


def rules_behind(tensor: tf.Tensor, inputs: Names, known: Settings) -> list[Any]:
    """The settings of the rules that make a tensor, which may be used as ids elsewhere."""
    ops = _behind([tensor], _operands)
    rules = _rules(ops, [tensor] * (tensor.dtype in (tf.int32, tf.int64)), inputs)
    return sorted([*rules.values(), *(known[op] for op in ops & known.keys())], key=repr)


def _rules(
    ops: Iterable[tf.Operation], ids: Sequence[tf.Tensor], inputs: Names
) -> dict[tf.Operation, Any]:
    rules: dict[tf.Operation, Any] = {}
    library = cache(lambda graph: graph.as_graph_def().library)
    for op in ops:
        if _MAKERS.fullmatch(op.type):
            rules[op], ids = _settings(op, inputs), [*ids, *op.inputs]
        elif op.type in op_types.FUNCTION_CALLS:
            nodes = reachable_nodes(tf.GraphDef(node=[op.node_def], library=library(op.graph)))
            if inner := {repr(_attributes(node)) for node in nodes if _MAKERS.fullmatch(node.op)}:
                rules[op] = sorted(inner)
    for op in _behind(ids, _carried):
        if op.type in _CURVES or op.type == "StringJoin" or any(_constants(op)):
            rules[op] = _settings(op, inputs)
    return rules


def _settings(op: tf.Operation, inputs: Names) -> Any:
    settings = [*_attributes(op.node_def), _constants(op)]
    if _JOINS.fullmatch(op.type):  # the result depends on which inputs are joined, in which order
        sources = (_behind([tensor], _operands) & inputs.keys() for tensor in op.inputs)
        settings += [sorted({inputs[each] for each in own}) for own in sources if own]
    return settings


def _attributes(node: tf.NodeDef) -> list[Any]:
    values = (node.attr[name] for name in _ATTRIBUTES if name in node.attr)
    kind = node.op.removesuffix("V2")
    return [kind, *([each.i, each.s, *each.list.i, *each.list.f] for each in values)]


def _constants(op: tf.Operation) -> list[str]:
    """Each operand's value if it is a constant that decides the ids, and otherwise ''."""
    if op.type in SELECTS:  # a mask value gets an id of its own
        test = op.inputs[0].op
        return _constants(test) if test.type in ("Equal", "NotEqual") else []
    is_arithmetic = op.type in _ARITHMETIC
    if not (is_arithmetic or op.type in ("GatherV2", "LowerBound", "UpperBound")):
        return []
    texts = []
    for tensor in op.inputs if is_arithmetic else op.inputs[:1]:
        while tensor.op.type in _REPEATS:
            tensor = tensor.op.inputs[0]
        # A ``Normalization`` has arrays of floats, and may be adapted again.
        is_statistic = is_arithmetic and tensor.dtype.is_floating and tensor.shape.rank
        value = None if tensor.op.type != "Const" or is_statistic else tf.get_static_value(tensor)
        texts.append("" if value is None else repr(tf.nest.flatten(_listed(value))))
    return texts


def _listed(value: Any) -> Any:
    return value if isinstance(value, bytes) else value.tolist()


def _carried(tensor: tf.Tensor) -> Iterable[tf.Tensor]:
    """The operands from whose elements an id's are computed, one by one."""
    op = tensor.op
    if op.type in SELECTS:
        test = op.inputs[0].op
        if test.type == "Less" and _constants(test) == ["", "[0]"]:
            return [op.inputs[2]]  # the other branch counts a negative id from the table's end
        # The ids of tokens that a lookup lacks may follow its own, however many those are.
        return [each for each in test.inputs if _is_looked_up(each)] or op.inputs[1:]
    if op.type == _LOOKUP:  # a string is its own token, however it was made
        return [op.inputs[1]] * op.inputs[1].dtype.is_integer
    if op.type in MOVES and not any(_constants(op)):
        return [op.inputs[MOVES[op.type][0]]]
    is_carrier = op.type in _CARRIERS or op.type in ("GatherV2", "IdentityN", "StringJoin")
    return _operands(tensor) if is_carrier else ()


def _is_looked_up(tensor: tf.Tensor) -> bool:
    while tensor.op.type in _REPEATS:
        tensor = tensor.op.inputs[0]
    return tensor.op.type == _LOOKUP


def _operands(tensor: tf.Tensor) -> Iterable[tf.Tensor]:
    if tensor.op.type == "IdentityN":
        return [tensor.op.inputs[tensor.value_index]]
    return () if tensor.op.type in op_types.SHAPE_READERS else tensor.op.inputs


def _behind(
    roots: Iterable[tf.Tensor], follow: Callable[[tf.Tensor], Iterable[tf.Tensor]]
) -> set[tf.Operation]:
    """As ``ancestors``, but it tells the outputs of one op apart."""
    found, waiting = dict[str, tf.Operation](), list(roots)
    while waiting:
        if (tensor := waiting.pop()).name not in found:
            found[tensor.name] = tensor.op
            waiting.extend(follow(tensor))
    return set(found.values())
